# plan-model llama-3-70b --cluster configs/clusters/h100-32x8.yaml --job configs/jobs/llama-3-pretraining.yaml
global_batch: 512
seq_len: 8k
precision: bf16
optimizer: adamw
engine: megatron

# The search keeps the layout keys that are given here, and chooses the others.
sequence_parallel: true
