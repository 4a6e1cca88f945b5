# python grpo.py     (this file goes beside grpo.py)
run_dir: runs/grpo
engine: grpo.Grpo
model:
  _target_: peft.get_peft_model
  model:
    _target_: transformers.AutoModelForCausalLM.from_pretrained
    _args_: [&name HuggingFaceTB/SmolLM2-135M-Instruct]  # any chat model, on the hub or in a folder
    dtype: float32  # on a TPU or a GPU, bfloat16 halves the memory
  peft_config: {_target_: peft.LoraConfig, task_type: CAUSAL_LM, r: 16, lora_alpha: 32, target_modules: all-linear}
data:
  train: &chats {_target_: tpuloop.Chats, source: problems.jsonl, tokenizer: *name, length: 256, split: "train[:80%]"}
  eval: {<<: *chats, split: "train[80%:]"}
  collate: {_target_: tpuloop.PadCollate, lengths: [32, 256], side: left}  # each length compiles once
  batch_size: 8  # prompts
optimizer: {_target_: torch.optim.AdamW, lr: 5e-4}
scheduler: {_target_: tpuloop.WarmupDecay, warmup_steps: 0.1}
train: {steps: 30, clip_norm: 1.0, compile: auto}  # on a TPU or a GPU, add precision: bf16
parallel: {processes: auto}  # use all of the host's chips
eval: {every_steps: 5}
log: {every_steps: 1}
checkpoint: {frozen: false}  # the base is read again at each resume, and not saved
params:
  group: 4           # answers to each prompt, at least 2
  max_new_tokens: 8  # an answer is cut off after so many
  temperature: 1.0
