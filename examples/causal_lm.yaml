# python -m tpuloop.train causal_lm.yaml params.text=my_book.txt     (causal_lm.py goes beside it)
run_dir: runs/causal-lm
engine: causal_lm.CausalLM
data:
  batch_size: 8
  collate: {_target_: tpuloop.PadCollate, lengths: [128]}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-4, weight_decay: 0.01}
scheduler: {_target_: tpuloop.WarmupDecay, warmup_steps: 10}
train: {steps: 200, accumulate: 2, clip_norm: 1.0, precision: bf16, compile: auto}
eval: {every_steps: 50, best: eval/loss}
params:
  model: distilbert/distilgpt2  # any causal language model, by name or folder
  text: null                    # a UTF-8 file; by default, Python's language reference
  length: 128                   # tokens in a block; keep data.collate.lengths in step
  held_out: 0.05                # the share at the end of the text that is only evaluated
