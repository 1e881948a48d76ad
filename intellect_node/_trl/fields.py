"""Every field of TRL's `GRPOConfig` is honoured, has no bearing here, or is refused when set."""

import dataclasses
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from intellect_node._errors import Error


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: `intellect_node._trl.settings` and the trainer read these. They may refuse some of their values.
HONOURED = _names("""
    output_dir run_name seed data_seed max_steps num_train_epochs shuffle_dataset
    per_device_train_batch_size gradient_accumulation_steps generation_batch_size
    steps_per_generation num_generations max_completion_length max_tool_calling_iterations
    temperature top_k top_p min_p generation_kwargs chat_template_kwargs model_init_kwargs
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim weight_decay adam_beta1
    adam_beta2 max_grad_norm loss_type importance_sampling_level epsilon epsilon_high delta beta
    use_bias_correction_kl entropy_coef scale_rewards reward_weights mask_truncated_completions
    disable_dropout bf16 fp16 use_cpu activation_checkpointing gradient_checkpointing use_vllm
    vllm_importance_sampling_correction vllm_importance_sampling_mode
    vllm_importance_sampling_clip_max vllm_importance_sampling_cap logging_strategy logging_steps
    logging_first_step report_to eval_strategy eval_steps eval_on_start num_generations_eval
    save_strategy save_steps save_total_limit resume_from_checkpoint push_to_hub hub_model_id
    hub_token hub_private_repo hub_revision
""")

#: These change how fast TRL gets to its result, or what it prints, and not the result.
NO_BEARING = _names("""
    average_tokens_across_devices tf32 bf16_full_eval fp16_full_eval use_cache
    activation_checkpointing_kwargs gradient_checkpointing_kwargs torch_empty_cache_steps
    torch_compile torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config
    log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level
    log_level_replica disable_tqdm debug skip_memory_metrics log_completions log_multimodal
    num_completions_to_print log_unique_prompts project trackio_space_id trackio_bucket_id
    trackio_static_space_id per_device_eval_batch_size prediction_loss_only eval_do_concat_batches
    eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics do_train
    do_eval do_predict save_only_model save_on_each_node enable_jit_checkpoint
    restore_callback_states_from_checkpoint hub_strategy hub_always_push metric_for_best_model
    greater_is_better accelerator_config dataloader_drop_last dataloader_num_workers
    dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
    dataloader_multiprocessing_context dataloader_in_order label_names length_column_name
    pad_to_multiple_of local_rank ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
    ddp_static_graph ddp_backend ddp_timeout fsdp_config ds3_gather_for_generation
    cache_implementation use_transformers_continuous_batching
    transformers_continuous_batching_config use_transformers_paged vllm_model_impl
    vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length vllm_server_base_url
    vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port trust_remote_code
    sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg
    vespo_lambda_neg ref_model_mixup_alpha ref_model_sync_steps entropy_coef_min entropy_coef_max
    entropy_coef_delta entropy_target
""")

_SEVERAL_CARDS = "for several cards, run intellect-trainer under torchrun"
_NO_SUCH = "there is no such setting here"
#: With what to say when one is not at its default.
REFUSED = {
    "adam_epsilon": "it is always 1e-8 here",
    "optim_args": "the optimizer is a plain AdamW",
    "optim_target_modules": "the optimizer is a plain AdamW",
    "num_iterations": "each completion is trained on once",
    "repetition_penalty": "only top_k, top_p and min_p can be verified",
    "vllm_structured_outputs_regex": "only top_k, top_p and min_p can be verified",
    "vllm_mode": "there is no server; let further machines in with friends=True",
    "vllm_tensor_parallel_size": "only a node of its own can split a model, by --tensor-parallel",
    "vllm_importance_sampling_clip_min": "the correction has no lower bound",
    "multi_objective_aggregation": "rewards are summed by their weights, and then normalised",
    "sync_ref_model": "the reference is always the model that the run began with",
    "load_best_model_at_end": "the trainer's command export gives the best step afterwards",
    "eval_delay": "evaluations begin with the first step",
    "ignore_data_skip": "a resumed run goes on with the tasks at which it stopped",
    "remove_unused_columns": "reward functions get every column",
    "full_determinism": "each run draws with seeds of its own",
    "log_completions_hub_repo": "the trainer's command rollouts writes them to a file",
    "fsdp": _SEVERAL_CARDS,
    "deepspeed": _SEVERAL_CARDS,
    "parallelism_config": _SEVERAL_CARDS,
    "auto_find_batch_size": "a pass that does not fit is made smaller anyway",
    "label_smoothing_factor": _NO_SUCH,
    "neftune_noise_alpha": _NO_SUCH,
    "train_sampling_strategy": _NO_SUCH,
    "router_aux_loss_coef": "a mixture of experts gets no loss for balance",
    "cast_lm_head_to_fp32": _NO_SUCH,
    "top_entropy_quantile": _NO_SUCH,
    "use_adaptive_entropy": _NO_SUCH,
    "off_policy_mask_threshold": _NO_SUCH,
}


def trl_config_class() -> Any:
    try:
        return import_module("trl").GRPOConfig
    except ImportError as error:
        raise Error("GRPOConfig is TRL's own; install intellect-node[trl]") from error


def refusals(args: Any) -> Iterator[str]:
    """A field of a later TRL is refused too. Those that a script's subclass adds are its own."""
    for field in dataclasses.fields(trl_config_class()):
        if field.name not in HONOURED | NO_BEARING and is_set(args, field):
            why = REFUSED.get(field.name, "it is not known here")
            yield f"{field.name}={getattr(args, field.name)!r:.60}: {why}"


def is_set(settings: Any, field: dataclasses.Field[Any]) -> bool:
    """A dataclass may turn a default of None into an empty list or dict."""
    value = getattr(settings, field.name)
    factory = field.default_factory
    default = field.default if factory is dataclasses.MISSING else factory()
    return bool(value != default and not (default is None and value in ([], {}, "")))
