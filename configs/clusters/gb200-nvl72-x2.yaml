# Two NVL72 racks. NVLink joins the 72 GPUs of a rack, and NICs join the racks.
name: gb200-nvl72-x2
nodes: 36
devices_per_node: 4
device: GB200
intra_node:
  domain_devices: 72
inter_node:
  bandwidth: 400 Gb/s
  nics_per_node: 4
