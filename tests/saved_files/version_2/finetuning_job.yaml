version: 2
global_batch: 4
seq_len: 16
engine: transformers
objective: dpo
lora_rank: 4
lora_targets: [q, v, down_proj]
quantization: nf4-dq
upcast_frozen: true
master_weights: true
moment_dtype: int8
compile: false
fused_optimizer: true
sync_each_batch: false
