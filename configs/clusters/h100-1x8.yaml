# One HGX H100 node. The preset supplies memory, peak rates and NVLink.
name: h100-1x8
nodes: 1
devices_per_node: 8
device: H100-SXM-80GB
