//! What each key of Hugging Face's config files means here.
//!
//! A key that changes Python's results is either read or refused. `tools/pretrained/config_keys.py` reads these lists,
//! checks that they name each key that Python looks at, and compares the results of changing it. The keys of tokenizers
//! and of generation are listed with their readers.

use serde_json::Value;
use sintered::Result;

use crate::config::Config;

/// The latest version of PEFT whose keys [`ADAPTER`] lists.
const CHECKED_PEFT: [u32; 2] = [0, 22];

/// The keys of one file, or of one section of it. Each list is separated by white space.
pub(crate) struct Keys {
    /// Its reader honours these, or refuses the values that it cannot honour.
    read: &'static str,
    /// Python reads these, but no result of ours depends on them.
    harmless: &'static str,
    /// These are refused, unless they are off or empty.
    unimplemented: &'static str,
    unknown: Unknown,
}

/// What happens to a key that is in no list.
enum Unknown {
    /// Python ignores it, and people keep their own notes there.
    Ignored,
    /// Python takes each key for an option, so it is one of a later version or of a fork.
    Refused,
    /// Python ignores it, but it is refused if it may be a variant of a later version of PEFT or of a fork.
    RefusedIfVariant,
}

impl Config {
    /// Refuses the keys that are not implemented.
    pub(crate) fn check(&self, keys: &Keys) -> Result<()> {
        let is_in = |list: &str, key: &str| list.split_whitespace().any(|listed| listed == key);
        let is_refused = |key: &&str| match keys.unknown {
            _ if is_in(keys.unimplemented, key) => true,
            _ if is_in(keys.read, key) || is_in(keys.harmless, key) => false,
            Unknown::Ignored => false,
            Unknown::Refused => true,
            Unknown::RefusedIfVariant => self.may_be_variant(key),
        };
        self.refuse(&self.keys().filter(is_refused).collect::<Vec<_>>())
    }

    /// A variant is a switch or a section of settings. In a later version's file it can be anything.
    fn may_be_variant(&self, key: &str) -> bool {
        let version = self.value("peft_version").and_then(Value::as_str).unwrap_or_default();
        let numbers: Vec<u32> = version.split('.').take(2).map_while(|number| number.parse().ok()).collect();
        numbers[..] > CHECKED_PEFT[..] || self.value(key).is_some_and(|value| value.is_boolean() || value.is_object())
    }
}

/// `config.json` of any model of `transformers`. Its `dtype` is harmless since `WeightFormat` chooses the precision.
pub(crate) const MODEL: Keys = Keys {
    read: "architectures id2label is_causal model_type num_labels transformers_weights",
    harmless: "_name_or_path attn_implementation auto_map chunk_size_feed_forward dtype experts_implementation
        gradient_checkpointing init_std initializer_factor label2id mtp_layer_types name_or_path output_attentions
        output_cross_attentions output_hidden_states problem_type return_dict torch_dtype transformers_version
        use_cache vision_aspect_ratio vision_feature_layer vision_feature_select_strategy",
    unimplemented: "add_cross_attention configuration_files fusion_config is_encoder_decoder per_layer_config
        pruned_heads quantization_config",
    unknown: Unknown::Ignored,
};

/// What BERT adds to [`MODEL`].
pub(crate) const BERT: Keys = Keys {
    read: "attention_probs_dropout_prob classifier_dropout hidden_act hidden_dropout_prob hidden_size initializer_range
        intermediate_size layer_norm_eps max_position_embeddings num_attention_heads num_hidden_layers pad_token_id
        position_embedding_type type_vocab_size vocab_size",
    harmless: "bos_token_id decoder embedding_size eos_token_id generator head_dim layer_types rope_parameters
        text_config tie_word_embeddings",
    unimplemented: "is_decoder",
    unknown: Unknown::Ignored,
};

/// What any language model adds to [`MODEL`]. Those that are not implemented change Python's KV cache.
pub(crate) const LANGUAGE_MODEL: Keys = Keys {
    read: "attention_chunk_size hidden_size initializer_range layer_types max_position_embeddings num_attention_heads
        num_hidden_layers sliding_window tie_word_embeddings vocab_size",
    harmless: "",
    unimplemented: "decoder generator kv_sharing_modes num_kv_shared_layers text_config text_encoder",
    unknown: Unknown::Ignored,
};

/// What GPT-2 adds to [`LANGUAGE_MODEL`].
pub(crate) const GPT2: Keys = Keys {
    read: "activation_function attn_pdrop embd_pdrop layer_norm_epsilon n_embd n_head n_inner n_layer n_positions
        resid_pdrop scale_attn_by_inverse_layer_idx scale_attn_weights",
    harmless: "head_dim pad_token_id reorder_and_upcast_attn rope_parameters summary_activation summary_first_dropout
        summary_proj_to_labels summary_type summary_use_proj",
    unimplemented: "",
    unknown: Unknown::Ignored,
};

/// What Llama adds to [`LANGUAGE_MODEL`].
pub(crate) const LLAMA: Keys = Keys {
    read: "attention_bias attention_dropout head_dim hidden_act intermediate_size mlp_bias num_key_value_heads
        original_max_position_embeddings pad_token_id partial_rotary_factor rms_norm_eps rope_parameters rope_scaling
        rope_theta",
    harmless: "pretraining_tp",
    unimplemented: "rope_interleaved",
    unknown: Unknown::Ignored,
};

/// Llama's `rope_parameters` or `rope_scaling`. The harmless keys belong to kinds of scaling that are refused.
pub(crate) const ROPE: Keys = Keys {
    read: "factor high_freq_factor low_freq_factor original_max_position_embeddings partial_rotary_factor rope_theta
        rope_type type",
    harmless: "attention_factor beta_fast beta_slow long_factor mrope_section mscale mscale_all_dim short_factor
        truncate",
    unimplemented: "full_attention",
    unknown: Unknown::Ignored,
};

/// What the ResNet of `transformers` adds to [`MODEL`].
pub(crate) const RESNET: Keys = Keys {
    read: "depths embedding_size hidden_act hidden_sizes image_processor_type layer_type num_channels",
    harmless: "decoder generator head_dim initializer_range out_features out_indices rope_parameters stage_names
        text_config text_encoder tie_word_embeddings vocab_size",
    unimplemented: "downsample_in_bottleneck downsample_in_first_stage",
    unknown: Unknown::Ignored,
};

/// `preprocessor_config.json`. ConvNeXt's processor, which ResNets use, never pads.
pub(crate) const PREPROCESSOR: Keys = Keys {
    read: "crop_pct crop_size do_center_crop do_normalize do_rescale do_resize feature_extractor_type image_mean
        image_processor_type image_std resample rescale_factor size",
    harmless: "data_format device disable_grouping do_convert_rgb do_pad image_seq_length input_data_format pad_size
        return_tensors",
    unimplemented: "default_to_square",
    unknown: Unknown::Ignored,
};

/// `timm`'s `config.json`. In its older, flat form it holds the keys of [`TIMM_PRETRAINED`] itself.
pub(crate) const TIMM: Keys = Keys {
    read: "architecture global_pool label_names labels model_args num_classes pretrained_cfg",
    harmless: "label_descriptions num_features",
    unimplemented: "",
    unknown: Unknown::Ignored,
};

/// `pretrained_cfg` in `timm`'s `config.json`. `timm` uses the `test_` keys only when it is asked to.
pub(crate) const TIMM_PRETRAINED: Keys = Keys {
    read: "crop_mode crop_pct input_size interpolation label_names label_offset mean num_classes std",
    harmless: "architecture classifier description file first_conv fixed_input_size hf_hub_id label_descriptions
        license min_input_size notes origin_url paper_ids paper_name pool_size source state_dict tag test_crop_pct
        test_input_size test_pool_size url",
    unimplemented: "custom_load hf_hub_filename",
    unknown: Unknown::Ignored,
};

/// `model_args` in `timm`'s `config.json`.
pub(crate) const TIMM_ARGS: Keys = Keys {
    read: "channels global_pool in_chans layers num_classes",
    harmless: "",
    unimplemented: "",
    unknown: Unknown::Refused,
};

/// `config_sentence_transformers.json`.
#[cfg(feature = "text")]
pub(crate) const SENTENCE_MODEL: Keys = Keys {
    read: "default_prompt_name model_type prompts truncate_dim",
    harmless: "__version__ requirements similarity_fn_name",
    unimplemented: "",
    unknown: Unknown::Ignored,
};

/// `sentence_bert_config.json`. The keys for queries and documents do not apply to a plain `encode`.
#[cfg(feature = "text")]
pub(crate) const SENTENCE_TRANSFORMER: Keys = Keys {
    read: "do_lower_case max_seq_length modality_config module_output_name transformer_task",
    harmless: "backend document_length query_expansion query_length unpad_inputs",
    unimplemented: "config_args config_kwargs model_args model_kwargs processing_kwargs processor_kwargs tokenizer_args
        tokenizer_name_or_path",
    unknown: Unknown::Refused,
};

/// The `config.json` of a sentence encoder's pooling.
#[cfg(feature = "text")]
pub(crate) const POOLING: Keys = Keys {
    read: "include_prompt pooling_mode pooling_mode_cls_token pooling_mode_max_tokens pooling_mode_mean_tokens",
    harmless: "embedding_dimension word_embedding_dimension",
    unimplemented: "pooling_mode_lasttoken pooling_mode_mean_sqrt_len_tokens pooling_mode_weightedmean_tokens",
    unknown: Unknown::Refused,
};

/// The `config.json` of a sentence encoder's normalisation.
#[cfg(feature = "text")]
pub(crate) const NORMALIZE: Keys =
    Keys { read: "module_input_name module_output_name", harmless: "", unimplemented: "", unknown: Unknown::Ignored };

/// `adapter_config.json`. The harmless keys say how the adapter was made, or mean nothing unless another is on.
pub(crate) const ADAPTER: Keys = Keys {
    read: "auto_mapping bias ensure_weight_tying exclude_modules init_lora_weights layers_pattern layers_to_transform
        lora_alpha lora_dropout modules_to_save peft_type r target_modules task_type use_rslora",
    harmless: "base_model_name_or_path eva_config fan_in_fan_out inference_mode megatron_config megatron_core
        modules_to_tie peft_version qalora_group_size revision runtime_config",
    unimplemented: "alora_invocation_tokens alpha_pattern arrow_config astra_config corda_config kasa_config
        layer_replication loftq_config lora_bias lora_ga_config monteclora_config rank_pattern target_parameters
        trainable_token_indices use_bdlora use_dora use_qalora velora_config",
    unknown: Unknown::RefusedIfVariant,
};
