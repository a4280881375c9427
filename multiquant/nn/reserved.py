"""Attribute names that modules may not use, because a torch, Keras or MindSpore base class uses them.

Every backend rejects all of these names, so that a model written on one backend runs on the others.
"""

_TORCH = """
    T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda double
    dump_patches eval extra_repr float get_buffer get_extra_state get_parameter get_submodule half ipu
    load_state_dict modules mtia named_buffers named_children named_modules named_parameters parameters
    register_backward_hook register_buffer register_forward_hook register_forward_pre_hook
    register_full_backward_hook register_full_backward_pre_hook register_load_state_dict_post_hook
    register_load_state_dict_pre_hook register_module register_parameter register_state_dict_post_hook
    register_state_dict_pre_hook requires_grad_ set_extra_state set_submodule share_memory state_dict to
    to_empty train training type xpu zero_grad
"""
_KERAS = """
    activity_regularizer add_loss add_metric add_variable add_weight autocast build build_from_config
    built call call_signature_parameters compute_dtype compute_mask compute_output_shape
    compute_output_spec count_params dtype dtype_policy from_config get_build_config get_config
    get_weights input_dtype input_spec load_own_variables lora_enabled losses metrics metrics_variables
    name non_trainable_variables non_trainable_weights path quantization_config quantization_mode
    quantize quantized_build quantized_call rematerialized_call save_own_variables set_weights
    stateless_call supports_jit supports_masking symbolic_call trainable trainable_variables
    trainable_weights variable_dtype variable_serialization_spec variables weights
"""
_MINDSPORE = """
    IGNORE_LIST add_flags add_flags_recursive arguments_key bprop bprop_debug cast_inputs cell_init_args
    cell_type cells cells_and_names check_names check_names_and_refresh_name cls_name compile_and_run
    compile_cache compile_phase compiled construct create_time enable_backward_hook exist_names
    exist_objs extend_repr generate_scope get_flags get_func_graph_proto get_inputs
    get_mixed_precision_type get_parameters get_scope get_sub_cell global_cells grad_ops_label has_bprop
    init_parameters_data insert_child_to_cell insert_param_to_cell is_top_cell jit_config_dict
    mixed_precision_type name_cells offload parallel_parameter_merge_net_dict
    parallel_parameter_name_list param_prefix parameter_layout_dict parameters_and_names
    parameters_broadcast_dict parameters_dict phase phase_cache pipeline_segment pipeline_stage
    recompute register_backward_pre_hook register_parameter_forward_hook register_saved_tensors_hooks
    remove_redundant_parameters requires_grad run_construct set_boost set_broadcast_flag set_comm_fusion
    set_data_parallel set_grad set_inputs set_jit_config set_mixed_precision_type set_train shard
    to_float total_instance_count trainable_params untrainable_params update_cell_prefix
    update_cell_type update_parameters_name
"""

RESERVED = {
    name: owner
    for owner, names in (("MindSpore", _MINDSPORE), ("Keras", _KERAS), ("torch", _TORCH))
    for name in names.split()
} | {"assign": "multiquant", "forward": "multiquant"}

# Reserved names that may still be set to plain values, as the frameworks and their users do.
SETTINGS = frozenset(
    """
    activity_regularizer arguments_key bprop_debug built cell_init_args cell_type compile_phase dtype_policy
    forward grad_ops_label input_spec is_top_cell mixed_precision_type param_prefix parameter_layout_dict
    parallel_parameter_merge_net_dict parallel_parameter_name_list pipeline_segment pipeline_stage
    requires_grad supports_jit supports_masking trainable training
    """.split()  # noqa: SIM905
)
