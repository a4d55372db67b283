# 16,384 H100s in pods of 256 nodes. A pod's uplink carries a seventh of what its NICs could send.
name: h100-2048x8-pods
nodes: 2048
devices_per_node: 8
device: H100-SXM-80GB
inter_node:
  bandwidth: 400 Gb/s
  nics_per_node: 8
racks:
  - nodes: 256
    oversubscription: 7
