version: 2
global_batch: 2
seq_len: 28
image_tokens: 6
freeze: [vision]
