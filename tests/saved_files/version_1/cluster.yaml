version: 1
name: two-kinds
devices_per_node: 4
node_groups:
  - nodes: 2
    device: {preset: H100, memory: 94 GiB, compute_scale: 0.9, memory_scale: 80%}
    intra_node: {domain_devices: 8}
  - nodes: 2
    device:
      name: card
      architecture: ampere
      memory: 40 GiB
      memory_bandwidth: 1555 GB/s
      flops: {fp32: 19.5 TFLOP/s, bf16: 312 TFLOP/s}
    intra_node:
      kind: pcie
      bandwidth: 32 GB/s
      islands:
        - {devices: 2, bandwidth: 300 GB/s}
inter_node: {bandwidth: 200 Gb/s, nics_per_node: 2, latency: 5 us, efficiency: 0.85, in_switch_reduction: true}
racks:
  - {nodes: 2, oversubscription: 2, latency: 7 us}
latency:
  base: {ring: 8.4 us, tree: 0 us}
  intra: {ring: 3.4 us, tree: 28 us}
  inter: {ring: 9.6 us, tree: 29 us}
  switch: 10 us
