version: 1
global_batch: 16
seq_len: 1k
precision: fp16
optimizer: adam
engine: torch
dp: 4
tp: 2
pp: 2
cp: 2
ep: 1
etp: 2
zero: 1
zero_group: 4
micro_batch: 2
virtual_stages: 2
schedule: interleaved
recompute: full
recompute_layers: 1
sequence_parallel: true
context_style: ring
pins: {"*.up_proj.weight": "[tp, -]"}
cuts: [model.layers.0.output]
passes: {overlap: false}
time_limit: 30
top: 2
