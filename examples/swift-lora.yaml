# LoRA on packed samples, for `swift sft examples/swift-lora.yaml`.
model: Qwen/Qwen3-8B
torch_dtype: bfloat16
attn_impl: flash_attn

tuner_type: lora
lora_rank: 16
target_modules: all-linear

dataset: my_data.jsonl
max_length: 4096
packing: true

per_device_train_batch_size: 1
gradient_accumulation_steps: 8
output_dir: output/qwen3-8b-lora
