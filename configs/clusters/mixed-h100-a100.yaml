# Two generations on one fabric. Ranks 0 to 15 are H100s, and 16 to 31 are A100s.
name: mixed-h100-a100
node_groups:
  - nodes: 2
    devices_per_node: 8
    device: H100-SXM-80GB
  - nodes: 2
    devices_per_node: 8
    device: A100-SXM-80GB
inter_node:
  bandwidth: 200 Gb/s
  nics_per_node: 8
