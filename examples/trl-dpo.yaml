# QLoRA on preference pairs, for `trl dpo --config`. The model is its own reference, with the adapters off.
model_name_or_path: Qwen/Qwen3-8B
dtype: bfloat16
load_in_4bit: true
use_peft: true
lora_target_modules: all-linear
dataset_name: trl-lib/ultrafeedback_binarized
beta: 0.1
max_length: 2048
output_dir: saves/qwen3-dpo
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
