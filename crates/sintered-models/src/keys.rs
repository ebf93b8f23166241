//! Every key of Hugging Face's config files, and what this crate does with it.
//!
//! A key that changes Python's results is either read or refused, so that a model never silently gives other results.
//! The scripts in `tools/pretrained` change each key that Python reads, and compare the results.
//! `config_keys.py` also reads the lists here, and checks that they are complete.

use serde_json::Value;
use sintered::Result;

use crate::config::Config;

/// The latest version of PEFT whose keys [`ADAPTER`] lists.
const CHECKED_PEFT: [u32; 2] = [0, 22];

/// The keys of one file, or of one section of it. Each list is separated by white space.
pub(crate) struct Keys {
    /// The file's reader implements these, or refuses the values that it does not implement.
    read: &'static str,
    /// Python reads these, but no result of ours depends on them.
    harmless: &'static str,
    /// These are refused, unless they are off or empty.
    unimplemented: &'static str,
    unknown: UnknownKeys,
}

/// What happens to a key that is in no list.
enum UnknownKeys {
    /// Python ignores it, and people keep their own notes there.
    Ignored,
    /// Python treats every key as an option, so an unknown one must be an option of a later version or of a fork.
    Refused,
    /// Python ignores it, but it is refused if it may turn on a LoRA variant of a later version of PEFT or of a fork.
    RefusedIfVariant,
}

fn is_in(list: &str, key: &str) -> bool {
    list.split_whitespace().any(|listed| listed == key)
}

impl Keys {
    pub fn is_read(&self, key: &str) -> bool {
        is_in(self.read, key)
    }

    pub fn is_listed(&self, key: &str) -> bool {
        self.is_read(key) || is_in(self.harmless, key) || is_in(self.unimplemented, key)
    }
}

impl Config {
    /// Checks that this is the `config.json` of a model of this type, with no general option that is not implemented.
    pub(crate) fn check_model_type(&self, model_type: &str) -> Result<()> {
        self.choice("model_type", None, &[(model_type, ())])?;
        self.check_keys(&MODEL)
    }

    /// Refuses the keys that are not implemented.
    pub(crate) fn check_keys(&self, keys: &Keys) -> Result<()> {
        let is_refused = |key: &&str| {
            if keys.is_listed(key) {
                return is_in(keys.unimplemented, key);
            }
            match keys.unknown {
                UnknownKeys::Ignored => false,
                UnknownKeys::Refused => true,
                UnknownKeys::RefusedIfVariant => self.may_be_variant(key),
            }
        };
        self.refuse_if_set(&self.keys().filter(is_refused).collect::<Vec<_>>())
    }

    /// So far, each LoRA variant is turned on by a flag or a section of settings. A later version might use any kind of
    /// value.
    fn may_be_variant(&self, key: &str) -> bool {
        let version = self.value("peft_version").and_then(Value::as_str).unwrap_or_default();
        let numbers: Vec<u32> = version.split('.').take(2).map_while(|number| number.parse().ok()).collect();
        let is_from_later_version = numbers[..] > CHECKED_PEFT[..];
        let is_flag_or_section = self.value(key).is_some_and(|value| value.is_boolean() || value.is_object());
        is_from_later_version || is_flag_or_section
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
    unknown: UnknownKeys::Ignored,
};

/// What BERT adds to [`MODEL`].
pub(crate) const BERT: Keys = Keys {
    read: "attention_probs_dropout_prob classifier_dropout hidden_act hidden_dropout_prob hidden_size initializer_range
        intermediate_size layer_norm_eps max_position_embeddings num_attention_heads num_hidden_layers pad_token_id
        position_embedding_type type_vocab_size vocab_size",
    harmless: "bos_token_id decoder embedding_size eos_token_id generator head_dim layer_types rope_parameters
        text_config tie_word_embeddings",
    unimplemented: "is_decoder",
    unknown: UnknownKeys::Ignored,
};

/// What any language model adds to [`MODEL`]. Those that are not implemented change Python's KV cache.
pub(crate) const LANGUAGE_MODEL: Keys = Keys {
    read: "attention_chunk_size hidden_size initializer_range layer_types max_position_embeddings num_attention_heads
        num_hidden_layers sliding_window tie_word_embeddings vocab_size",
    harmless: "",
    unimplemented: "decoder generator kv_sharing_modes num_kv_shared_layers text_config text_encoder",
    unknown: UnknownKeys::Ignored,
};

/// What GPT-2 adds to [`LANGUAGE_MODEL`].
pub(crate) const GPT2: Keys = Keys {
    read: "activation_function attn_pdrop embd_pdrop layer_norm_epsilon n_embd n_head n_inner n_layer n_positions
        resid_pdrop scale_attn_by_inverse_layer_idx scale_attn_weights",
    harmless: "head_dim pad_token_id reorder_and_upcast_attn rope_parameters summary_activation summary_first_dropout
        summary_proj_to_labels summary_type summary_use_proj",
    unimplemented: "",
    unknown: UnknownKeys::Ignored,
};

/// What Llama adds to [`LANGUAGE_MODEL`].
pub(crate) const LLAMA: Keys = Keys {
    read: "attention_bias attention_dropout head_dim hidden_act intermediate_size mlp_bias num_key_value_heads
        original_max_position_embeddings pad_token_id partial_rotary_factor rms_norm_eps rope_parameters rope_scaling
        rope_theta",
    harmless: "pretraining_tp",
    unimplemented: "rope_interleaved",
    unknown: UnknownKeys::Ignored,
};

/// Llama's `rope_parameters` or `rope_scaling`. The harmless keys belong to kinds of scaling that are refused.
pub(crate) const ROPE: Keys = Keys {
    read: "factor high_freq_factor low_freq_factor original_max_position_embeddings partial_rotary_factor rope_theta
        rope_type type",
    harmless: "attention_factor beta_fast beta_slow long_factor mrope_section mscale mscale_all_dim short_factor
        truncate",
    unimplemented: "full_attention",
    unknown: UnknownKeys::Ignored,
};

/// `generation_config.json`, which has the keys of `transformers`' `GenerationConfig`. The harmless keys change only
/// the speed or what else Python returns, or mean nothing without beam search or an encoder.
pub(crate) const GENERATION: Keys = Keys {
    read: "bad_words_ids begin_suppress_tokens cache_implementation do_sample encoder_no_repeat_ngram_size
        encoder_repetition_penalty eos_token_id epsilon_cutoff eta_cutoff exponential_decay_length_penalty
        force_bos_token_to_be_generated forced_bos_token_id forced_eos_token_id guidance_scale max_length
        max_new_tokens max_time min_length min_new_tokens min_p no_repeat_ngram_size num_beams num_return_sequences
        penalty_alpha remove_invalid_values repetition_penalty sequence_bias stop_strings suppress_tokens temperature
        top_h top_k top_p typical_p",
    harmless: "assistant_confidence_threshold assistant_early_exit assistant_lookbehind bos_token_id cache_config
        compile_config continuous_batching_config decoder_start_token_id disable_compile diversity_penalty
        early_stopping length_penalty low_memory max_cache_len max_matching_ngram_size num_assistant_tokens
        num_assistant_tokens_schedule num_beam_groups output_attentions output_hidden_states output_logits
        output_scores pad_token_id prefill_chunk_size prompt_lookup_num_tokens renormalize_logits
        return_dict_in_generate speculation_type target_lookbehind use_cache use_mtp",
    unimplemented: "assistant_ensemble_weight constraints dola_layers force_words_ids is_assistant token_healing
        watermarking_config",
    unknown: UnknownKeys::Ignored,
};

/// `tokenizer_config.json`, apart from the class, the special tokens and the chat template. The keys that are not
/// implemented would take the vocabulary or a step from somewhere other than `tokenizer.json`. The harmless ones are
/// listed in `tools/pretrained/tokenizer_keys.py`.
#[cfg(feature = "text")]
pub(crate) const TOKENIZER: Keys = Keys {
    read: "add_prefix_space clean_up_tokenization_spaces
        clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output do_lower_case extra_ids legacy max_len
        model_input_names model_max_length padding_side split_special_tokens strip_accents tokenize_chinese_chars
        truncation_side",
    harmless: "",
    unimplemented: "_json_padding _json_truncation _spm_precompiled_charsmap fast_tokenizer_files gguf_file init_inputs
        post_processor tokenizer_object tokenizer_padding tokenizer_truncation",
    unknown: UnknownKeys::Ignored,
};
/// What the ResNet of `transformers` adds to [`MODEL`].
pub(crate) const RESNET: Keys = Keys {
    read: "depths embedding_size hidden_act hidden_sizes image_processor_type layer_type num_channels",
    harmless: "decoder generator head_dim initializer_range out_features out_indices rope_parameters stage_names
        text_config text_encoder tie_word_embeddings vocab_size",
    unimplemented: "downsample_in_bottleneck downsample_in_first_stage",
    unknown: UnknownKeys::Ignored,
};

/// `preprocessor_config.json`. ConvNeXt's processor, which ResNets use, never pads.
pub(crate) const PREPROCESSOR: Keys = Keys {
    read: "crop_pct crop_size do_center_crop do_normalize do_rescale do_resize feature_extractor_type image_mean
        image_processor_type image_std resample rescale_factor size",
    harmless: "data_format device disable_grouping do_convert_rgb do_pad image_seq_length input_data_format pad_size
        return_tensors",
    unimplemented: "default_to_square",
    unknown: UnknownKeys::Ignored,
};

/// `timm`'s `config.json`. In its older, flat form it holds the keys of [`TIMM_PRETRAINED`] itself.
pub(crate) const TIMM: Keys = Keys {
    read: "architecture global_pool label_names labels model_args num_classes pretrained_cfg",
    harmless: "label_descriptions num_features",
    unimplemented: "",
    unknown: UnknownKeys::Ignored,
};

/// `pretrained_cfg` in `timm`'s `config.json`. `timm` uses the `test_` keys only when it is asked to.
pub(crate) const TIMM_PRETRAINED: Keys = Keys {
    read: "crop_mode crop_pct input_size interpolation label_names label_offset mean num_classes std",
    harmless: "architecture classifier description file first_conv fixed_input_size hf_hub_id label_descriptions
        license min_input_size notes origin_url paper_ids paper_name pool_size source state_dict tag test_crop_pct
        test_input_size test_pool_size url",
    unimplemented: "custom_load hf_hub_filename",
    unknown: UnknownKeys::Ignored,
};

/// `model_args` in `timm`'s `config.json`.
pub(crate) const TIMM_ARGS: Keys = Keys {
    read: "channels global_pool in_chans layers num_classes",
    harmless: "",
    unimplemented: "",
    unknown: UnknownKeys::Refused,
};

/// `config_sentence_transformers.json`.
#[cfg(feature = "text")]
pub(crate) const SENTENCE_MODEL: Keys = Keys {
    read: "default_prompt_name model_type prompts truncate_dim",
    harmless: "__version__ requirements similarity_fn_name",
    unimplemented: "",
    unknown: UnknownKeys::Ignored,
};

/// `sentence_bert_config.json`. The keys for queries and documents do not apply to a plain `encode`.
#[cfg(feature = "text")]
pub(crate) const SENTENCE_TRANSFORMER: Keys = Keys {
    read: "do_lower_case max_seq_length modality_config module_output_name transformer_task",
    harmless: "backend document_length query_expansion query_length unpad_inputs",
    unimplemented: "config_args config_kwargs model_args model_kwargs processing_kwargs processor_kwargs tokenizer_args
        tokenizer_name_or_path",
    unknown: UnknownKeys::Refused,
};

/// The `config.json` of a sentence encoder's pooling.
#[cfg(feature = "text")]
pub(crate) const POOLING: Keys = Keys {
    read: "include_prompt pooling_mode pooling_mode_cls_token pooling_mode_max_tokens pooling_mode_mean_tokens",
    harmless: "embedding_dimension word_embedding_dimension",
    unimplemented: "pooling_mode_lasttoken pooling_mode_mean_sqrt_len_tokens pooling_mode_weightedmean_tokens",
    unknown: UnknownKeys::Refused,
};

/// The `config.json` of a sentence encoder's normalisation.
#[cfg(feature = "text")]
pub(crate) const NORMALIZE: Keys = Keys {
    read: "module_input_name module_output_name",
    harmless: "",
    unimplemented: "",
    unknown: UnknownKeys::Ignored,
};

/// `adapter_config.json`. The harmless keys say how the adapter was made, or mean nothing unless another is on.
pub(crate) const ADAPTER: Keys = Keys {
    read: "auto_mapping bias ensure_weight_tying exclude_modules init_lora_weights layers_pattern layers_to_transform
        lora_alpha lora_dropout modules_to_save peft_type r target_modules task_type use_rslora",
    harmless: "base_model_name_or_path eva_config fan_in_fan_out inference_mode megatron_config megatron_core
        modules_to_tie peft_version qalora_group_size revision runtime_config",
    unimplemented: "alora_invocation_tokens alpha_pattern arrow_config astra_config corda_config kasa_config
        layer_replication loftq_config lora_bias lora_ga_config monteclora_config rank_pattern target_parameters
        trainable_token_indices use_bdlora use_dora use_qalora velora_config",
    unknown: UnknownKeys::RefusedIfVariant,
};
