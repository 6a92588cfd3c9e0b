"""Option names from Lightning, transformers and Hydra, with their equivalents in labrig.

The tables are used for the hints in error messages.
"""


def expand_keys(table: dict[str, str]) -> dict[str, str]:
    """Expand a table whose keys list several names, separated by spaces, into one entry for each name."""
    return {name: value for names, value in table.items() for name in names.split()}


# These map another tool's option to labrig's key, flag or command.
SETTINGS = expand_keys(
    {
        "max_epochs num_train_epochs": "train.epochs",
        "max_steps": "train.steps",
        "max_time": "train.time_limit",
        "per_device_train_batch_size": "train.data_loader.batch_size",
        "accumulate_grad_batches gradient_accumulation_steps": "train.accumulate",
        "gradient_clip_val max_grad_norm": "train.clip_norm",
        "gradient_checkpointing": "train.activation_checkpointing",
        "lr_scheduler lr_scheduler_type warmup_steps": "train.scheduler.learning_rate",
        "datamodule train_dataloader train_dataset": "train.data_loader",
        "data_collator": "train.data_loader.collect_fn",
        "save_steps every_n_train_steps": "train.model_saver.save_interval",
        "save_top_k save_total_limit": "train.model_saver.keep_last",
        "metric_for_best_model": "train.model_saver.monitor",
        "val_dataloaders eval_dataset": "validation.data_loaders",
        "val_check_interval check_val_every_n_epoch eval_steps": "validation.interval",
        "log_every_n_steps logging_steps": "logger.log_interval",
        "default_root_dir output_dir": "logger.log_dir",
        "report_to": "logger.writers",
        "precision bf16 fp16": "precision",
        "accelerator": "device",
        "allow_tf32 matmul_precision": "tf32",
        "torch_compile": "train.compile",
        "seed_everything": "seed",
        "callbacks": "hooks",
        "defaults": "import",
        "devices gpus": "--num-gpus",
        "fsdp fsdp_config": "train.sharding",
        "ddp_timeout": "hang_timeout",
        "ckpt_path resume_from_checkpoint": "--resume",
        "multirun": "labrig sweep",
        "auto_lr_find": "labrig find lr",
        "auto_scale_batch_size auto_find_batch_size": "labrig find batch-size",
    }
)

# Hydra reads these keys in any mapping. Each has the fix that its error message gives.
HYDRA_KEYS = {
    "_target_": "write `class` in place of `_target_`",
    "_partial_": "remove it; labrig supplies an optimizer's `params` and a scheduler's `optimizer`",
}

# These map Lightning's values of `precision` to labrig's.
PRECISIONS = {"bf16-mixed": "bf16", "16-mixed": "fp16", "32-true": "fp32"}

# In other tools these values mean the newest checkpoint, which labrig calls `auto`.
NEWEST_CHECKPOINT = ("last", "last.ckpt", "latest", "true", "True")

# These map the methods of other tools' callbacks to those of labrig's hooks.
CALLBACK_METHODS = expand_keys(
    {
        "setup on_fit_start on_train_start on_train_begin on_init_end": "before_train",
        "on_train_epoch_start on_epoch_begin": "before_epoch",
        "on_train_batch_start on_step_begin": "before_step",
        "on_after_backward on_before_optimizer_step on_pre_optimizer_step": "after_backward",
        "on_train_batch_end on_step_end on_optimizer_step": "after_step",
        "on_train_epoch_end on_epoch_end": "after_epoch",
        "on_validation_end on_validation_epoch_end on_evaluate": "after_validation",
        "teardown on_fit_end on_train_end": "after_train",
        "on_save_checkpoint": "state_dict",
        "on_load_checkpoint": "load_state_dict",
    }
)
