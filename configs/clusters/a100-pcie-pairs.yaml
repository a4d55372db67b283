# Two PCIe servers whose GPUs are bridged in pairs, with one NIC each.
name: a100-pcie-pairs
nodes: 2
devices_per_node: 4
device: A100-PCIe-80GB
intra_node:
  islands:
    - devices: 2
      bandwidth: 300 GB/s
inter_node:
  bandwidth: 100 Gb/s
  nics_per_node: 1
