version: 2
global_batch: 16
seq_len: 16
engine: megatron
precision: fp8
fp8_recipe: blockwise
low_precision_weights: true
optimizer: adamw
gradient_dtype: bf16
moment_dtype: bf16
offload: [activations]
dp_overlap: true
tp_overlap: true
ep_overlap: true
dispatcher: deepep
expert_imbalance: 1.5
cuda_graphs: partial
recompute: selective
recompute_modules: [norm, mla-up]
mtp_layers: 1
tp: 2
pp: 2
ep: 2
etp: 1
zero: 1
sequence_parallel: true
virtual_stages: 2
layer_split: [0, 1, 1, 0]
