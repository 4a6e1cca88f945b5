# python sft.py params.data=chats.jsonl     (this file goes beside sft.py)
run_dir: runs/sft
engine: sft.Sft
init_from: hf://HuggingFaceTB/SmolLM2-135M-Instruct  # any chat model, on the hub or in a folder
data:
  batch_size: 8
  collate: {_target_: tpuloop.PadCollate, lengths: [128, 512, 2048]}  # each length compiles once
optimizer: {_target_: torch.optim.AdamW, lr: 2e-4}  # about 2e-5 without LoRA
scheduler: {_target_: tpuloop.WarmupDecay, warmup_steps: 5}
train: {epochs: 2, clip_norm: 1.0, precision: bf16, compile: auto, recompute: true}
eval: {every_steps: 50}
checkpoint: {frozen: false}  # the base is read again at each resume, and not saved
params:
  data: null              # a JSONL file of chats
  held_out: 0.05          # the share at the end of the file that is only evaluated; it may be 0
  lora: {r: 16, lora_alpha: 32, target_modules: all-linear}  # null trains all the weights
  frozen_dtype: bfloat16  # of the base under LoRA
  pack: false             # true fills rows of the longest length with several chats each
  sample_tokens: 32
