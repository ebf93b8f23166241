//! What a model gives for the text and the picture that `agree.py` wrote.

use std::path::Path;

use sintered::Result;
use sintered::io::TensorFile;
use sintered_models::prelude::*;

use crate::Kind;

const GREEDY_TOKENS: usize = 64;

fn row(ids: &[u32]) -> Tensor {
    Tensor::from_vec(ids.iter().map(|&id| i64::from(id)).collect(), [1, ids.len()])
}

pub fn write(kind: Kind, source: &Source, folder: &Path) -> Result<()> {
    let (text, saved) = (std::fs::read_to_string(folder.join("input.txt"))?, folder.join("saved"));
    let lines: Vec<_> = text.lines().collect();
    let outputs = match kind {
        Kind::Resnet => {
            let (model, images) =
                (ResNet::from_pretrained(source)?, TensorFile::read(folder.join("input.safetensors"))?);
            model.save_pretrained(saved)?;
            let (images, forward) = (&images.tensors["images"], |x: &Tensor| no_grad(|| model.forward(x)));
            let picture = model.transform().apply(&sintered::data::read_image(folder.join("input.png"))?)?;
            vec![("logits", forward(images)), ("compiled logits", compile(forward).call(images)), ("picture", picture)]
        }
        Kind::Encoder => {
            let model = SentenceEncoder::from_pretrained(source)?;
            model.save_pretrained(saved)?;
            let (tokens, forward) = (model.tokenize(&lines)?, |x: &Tokens| no_grad(|| model.bert().forward(x)));
            let (eager, compiled) = (forward(&tokens), compile(forward).call(&tokens));
            vec![
                ("ids", tokens.ids),
                ("hidden", eager),
                ("compiled hidden", compiled),
                ("sentences", model.encode(&lines)?),
            ]
        }
        Kind::Language => {
            let (model, tokenizer) = (CausalLm::from_pretrained(source)?, Tokenizer::from_pretrained(source)?);
            model.save_pretrained(&saved)?;
            tokenizer.save_pretrained(&saved)?;
            let encode = |text: &&str| match tokenizer.has_chat_template() {
                true => tokenizer.encode_chat(&[Message::user(*text)]),
                false => tokenizer.encode(text),
            };
            let prompts: Vec<_> = lines.iter().map(encode).collect::<Result<_>>()?;
            let options = GenerateOptions::new().max_tokens(GREEDY_TOKENS).sampler(Sampler::greedy()).stop_tokens([]);
            let greedy = |prompts| model.generate(prompts, &options).map(|generation| row(&generation.finish()[0]));
            let ids = row(&prompts[0]);
            let logits = no_grad(|| model.forward(&ids));
            vec![
                ("ids", ids),
                ("logits", logits),
                ("greedy", greedy(&prompts[..1])?),
                ("batched greedy", greedy(&prompts)?),
            ]
        }
        Kind::Lora => {
            let (model, ids) =
                (CausalLm::from_pretrained(source)?, row(&Tokenizer::from_pretrained(source)?.encode(&text)?));
            manual_seed(0);
            let lora = LoraConfig::new(8).alpha(16.0).attach(&model)?;
            let opt = AdamW::new(lora.parameters(), 1e-3);
            for _ in 0..3 {
                opt.zero_grad();
                model.loss(&ids, &ids).backward();
                opt.step();
            }
            lora.save_pretrained(saved)?;
            let logits = no_grad(|| model.forward(&ids));
            lora.merge(&model)?;
            model.save_pretrained(folder.join("merged"))?;
            vec![("logits", logits), ("ids", ids)]
        }
    };
    let mut file = TensorFile::default();
    file.tensors.extend(outputs.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)));
    file.write(folder.join("output.safetensors"))
}
