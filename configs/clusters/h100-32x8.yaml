# 256 H100s on InfiniBand, with one NIC for each GPU.
name: h100-32x8
nodes: 32
devices_per_node: 8
device: H100-SXM-80GB
inter_node:
  bandwidth: 400 Gb/s # of one NIC
  nics_per_node: 8
