//! The classes of tokenizer in `transformers`, and which one a folder gets.
//!
//! Every class but the generic one takes only the vocabulary from `tokenizer.json`, and builds its own pipeline around
//! it.

use sintered::Result;

use crate::config::Config;

/// The names that every tokenizer knows, in the order in which new tokens get their ids.
pub(super) const STANDARD: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

const KEY: &str = "tokenizer_class";
pub(super) const REMEDY: &str =
    "to use tokenizer.json as it is, set \"tokenizer_class\" to \"PreTrainedTokenizerFast\" in tokenizer_config.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TokenizerClass {
    Generic,
    Bert,
    DistilBert,
    MpNet,
    Gpt2,
    GptNeoX,
    Qwen2,
    Roberta,
    Llama,
    CodeLlama,
    Gemma,
    XlmRoberta,
    T5,
}

/// The names of each class, without any `Fast` at the end. The first is the one that is saved.
const NAMES: [(TokenizerClass, &[&str]); 13] = [
    (TokenizerClass::Generic, &["PreTrainedTokenizerFast", "TokenizersBackend", "BloomTokenizer"]),
    (TokenizerClass::Bert, &["BertTokenizer"]),
    (TokenizerClass::DistilBert, &["DistilBertTokenizer"]),
    (TokenizerClass::MpNet, &["MPNetTokenizer"]),
    (TokenizerClass::Gpt2, &["GPT2Tokenizer"]),
    (TokenizerClass::GptNeoX, &["GPTNeoXTokenizer"]),
    (TokenizerClass::Qwen2, &["Qwen2Tokenizer"]),
    (TokenizerClass::Roberta, &["RobertaTokenizer", "BartTokenizer"]),
    (TokenizerClass::Llama, &["LlamaTokenizer"]),
    (TokenizerClass::CodeLlama, &["CodeLlamaTokenizer"]),
    (TokenizerClass::Gemma, &["GemmaTokenizer"]),
    (TokenizerClass::XlmRoberta, &["XLMRobertaTokenizer"]),
    (TokenizerClass::T5, &["T5Tokenizer"]),
];

/// The types of model that get a class when their files name none.
const DEFAULT_FOR: [(TokenizerClass, &str); 10] = [
    (TokenizerClass::Generic, "llama"),
    (TokenizerClass::Bert, "bert convbert distilbert electra ernie megatron-bert nomic_bert squeezebert"),
    (TokenizerClass::MpNet, "mpnet"),
    (TokenizerClass::Gpt2, "codegen gpt2 gpt_neo gptj opt phi starcoder2"),
    (TokenizerClass::GptNeoX, "gpt_neox"),
    (TokenizerClass::Qwen2, "qwen2_moe qwen3 qwen3_moe"),
    (TokenizerClass::Roberta, "bart longformer roberta"),
    (TokenizerClass::Gemma, "gemma gemma2 gemma3 gemma3_text"),
    (TokenizerClass::XlmRoberta, "xlm-roberta"),
    (TokenizerClass::T5, "mt5 t5"),
];

/// The types of model that get a class whichever their files name. `None` is a class that is not implemented.
const FORCED_FOR: [(Option<TokenizerClass>, &str); 4] = [
    (
        Some(TokenizerClass::Generic),
        "EvollaModel arctic aria beam bigbird_pegasus canary chatlm cohere_asr ernie4_5 ernie4_5_moe flex_olmo fuyu glm \
         glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image glmasr got_ocr2 gpt_bigcode gradium_phonon_tts granite \
         granitemoe granitemoehybrid granitemoeshared h2ovl_chat hyperclovax hyperclovax_vlm internlm2 internlm3 \
         iquestcoder jamba kimi_k25 kimi_linear kosmos-2 llava llava_next mimo_v2_flash minicpm3 minicpm_ocr minicpmv \
         minicpmv4_6 minicpmv4_7 minimax_m2 ministral ministral3 mistral mistral3 mistral_large4 mixtral modernbert \
         modernbert-decoder molmo molmo2 nemo_speechlm nemotron nvfp4 nystromformer olmo2 olmo3 olmo_hybrid omniasr \
         opencua openvla paddleocr_vl pegasus_x persimmon phi3 phi3_v phimoe pix2struct pixtral pocket_tts smolvlm \
         stablelm step3_vl umt5 vipllava voxtral voxtral_realtime xlm-roberta-xl",
    ),
    (Some(TokenizerClass::Gpt2), "hyperclovax_vision_v2"),
    (Some(TokenizerClass::Qwen2), "qwen2"),
    (None, "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp siglip2"),
];

fn for_type<T: Copy>(table: &[(T, &str)], model_type: &str) -> Option<T> {
    table.iter().find(|(_, types)| types.split(' ').any(|name| name == model_type)).map(|(class, _)| *class)
}

impl TokenizerClass {
    /// The class that `AutoTokenizer` chooses from `tokenizer_config.json`, `config.json` and the text of
    /// `tokenizer.json`.
    pub fn choose(config: &Config, model: &Config, vocabulary: &str) -> Result<Self> {
        let not_implemented =
            |file: &Config, key: &str| file.error(key, format!("whose tokenizer is not implemented; {REMEDY}"));
        let model_type = model.get::<String>("model_type")?;
        let naming = if config.value(KEY).is_some() { config } else { model };
        let name = naming.get::<String>(KEY)?;
        let named = name.as_deref().and_then(Self::named);

        if let Some(forced) = model_type.as_deref().and_then(|name| for_type(&FORCED_FOR, name)) {
            let why = "whose tokenizer is not implemented";
            return forced.ok_or_else(|| model.error("model_type", why));
        }
        match (name, named, model_type) {
            // Many models name Llama's class for a vocabulary of bytes, which it would garble.
            (_, Some(Self::Llama), _) if vocabulary.contains("\"ByteLevel\"") => Ok(Self::Generic),
            (_, Some(class), _) => Ok(class),
            (Some(_), None, _) => Err(not_implemented(naming, KEY)),
            (None, _, Some(name)) => for_type(&DEFAULT_FOR, &name).ok_or_else(|| not_implemented(model, "model_type")),
            (None, _, None) => Ok(Self::Generic),
        }
    }

    /// Whether `config.json` is likely to decide the class. It does if `tokenizer_config.json` names none. It also
    /// overrules the two that models of other types are known to name wrongly: Llama's, and GPT-2's for a
    /// `tokenizer.json` that splits texts by a pattern of its own.
    pub fn needs_model_type(config: &Config, file: &serde_json::Value) -> Result<bool> {
        let Some(name) = config.get::<String>(KEY)? else { return Ok(true) };
        Ok(match Self::named(&name) {
            None | Some(Self::Llama) => true,
            Some(Self::Gpt2) => file["pre_tokenizer"].to_string().contains("\"Split\""),
            Some(_) => false,
        })
    }

    fn named(name: &str) -> Option<Self> {
        let is_same = |known: &&str| known.trim_end_matches("Fast") == name.trim_end_matches("Fast");
        NAMES.iter().find(|(_, names)| names.iter().any(is_same)).map(|(class, _)| *class)
    }

    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(class, _)| *class == self).expect("every class has a name").1[0]
    }

    pub fn pads_left(self) -> bool {
        matches!(self, Self::Llama | Self::CodeLlama | Self::Gemma)
    }

    /// The special tokens that it has unless the files say otherwise. `None` keeps out the one that `tokenizer.json`
    /// pads with.
    pub fn special_tokens(self) -> Vec<(&'static str, Option<&'static str>)> {
        const END: &str = "<|endoftext|>";
        let [bos, eos, unk, sep, pad, cls, mask] = STANDARD.map(|name| move |token: &'static str| (name, Some(token)));
        let sentence = [bos("<s>"), eos("</s>")];
        let encoder = [sep("</s>"), cls("<s>"), pad("<pad>"), mask("<mask>")];
        let infilling = [
            ("prefix_token", Some("▁<PRE>")),
            ("middle_token", Some("▁<MID>")),
            ("suffix_token", Some("▁<SUF>")),
            ("eot_token", Some("▁<EOT>")),
            ("fill_token", Some("<FILL_ME>")),
        ];
        match self {
            Self::Generic => vec![],
            Self::Bert | Self::DistilBert => {
                vec![unk("[UNK]"), sep("[SEP]"), pad("[PAD]"), cls("[CLS]"), mask("[MASK]")]
            }
            Self::MpNet => [&sentence[..], &encoder, &[unk("[UNK]")]].concat(),
            Self::Roberta | Self::XlmRoberta => [&sentence[..], &encoder, &[unk("<unk>")]].concat(),
            Self::Gpt2 => vec![bos(END), eos(END), unk(END), ("pad_token", None)],
            Self::GptNeoX => vec![bos(END), eos(END), unk(END), pad("<|padding|>")],
            Self::Qwen2 => vec![eos(END), unk(END), pad(END)],
            Self::Llama => [&sentence[..], &[unk("<unk>")]].concat(),
            Self::CodeLlama => [&sentence[..], &[unk("<unk>")], &infilling].concat(),
            Self::Gemma => vec![bos("<bos>"), eos("<eos>"), unk("<unk>"), pad("<pad>"), mask("<mask>")],
            Self::T5 => vec![eos("</s>"), unk("<unk>"), pad("<pad>")],
        }
    }
}
