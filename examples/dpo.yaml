# python dpo.py     (this file goes beside dpo.py)
run_dir: runs/dpo
engine: dpo.Dpo
model:
  _target_: peft.get_peft_model
  model:
    _target_: transformers.AutoModelForCausalLM.from_pretrained
    _args_: [&name HuggingFaceTB/SmolLM2-135M-Instruct]  # any chat model, on the hub or in a folder
    dtype: float32  # on a TPU or a GPU, bfloat16 halves the memory
  peft_config: {_target_: peft.LoraConfig, task_type: CAUSAL_LM, r: 16, lora_alpha: 32, target_modules: all-linear}
data:
  train: &chats {_target_: tpuloop.Chats, source: pairs.jsonl, tokenizer: *name, length: 2048, split: "train[:90%]"}
  eval: {<<: *chats, split: "train[90%:]"}
  collate: {_target_: tpuloop.PadCollate, lengths: [128, 512, 2048]}  # each length compiles once
  batch_size: 8
optimizer: {_target_: torch.optim.AdamW, lr: 2e-5}
scheduler: {_target_: tpuloop.WarmupDecay, warmup_steps: 0.1}
train: {epochs: 1, clip_norm: 1.0, recompute: true, compile: auto}  # on a TPU or a GPU, add precision: bf16
parallel: {processes: auto}  # use all of the host's chips
eval: {every_steps: 50}
checkpoint: {frozen: false}  # the base is read again at each resume, and not saved
params: {beta: 0.1}  # the higher, the closer the model stays to its reference
