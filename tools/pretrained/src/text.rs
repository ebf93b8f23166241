//! What a tokenizer, a chat template or `generate` gives for the JSON request on standard input.

use clap::ValueEnum;
use serde_json::{Value, from_value, json};
use sintered::{Error, Result};
use sintered_models::prelude::*;

#[derive(Clone, Copy, ValueEnum)]
pub enum Question {
    /// The text of each of `chats`, or the error
    Chat,
    /// The ids of `texts`, alone, in a batch, and in pairs that are cut to `limit`; and the text of `ids`
    Tokenize,
    /// The tokens that follow `prompts`, with the model's own settings
    Generate,
}

/// Prints the answer as JSON. A refusal is an object with the key `error`.
pub fn answer(question: Question, source: &Source) -> Result<()> {
    let request: Value = serde_json::from_reader(std::io::stdin()).map_err(Error::other)?;
    let answer = match question {
        Question::Chat => chat(source, &request),
        Question::Tokenize => tokenize(source, &request),
        Question::Generate => generate(source, &request),
    };
    println!("{}", or_error(answer));
    Ok(())
}

fn or_error(answer: Result<Value>) -> Value {
    answer.unwrap_or_else(|error| json!({ "error": error.to_string() }))
}

fn chat(source: &Source, request: &Value) -> Result<Value> {
    let tokenizer = Tokenizer::from_pretrained(source)?;
    let chats: Vec<Vec<(String, String)>> = from_value(request["chats"].clone()).map_err(Error::other)?;
    let render = |chat: Vec<(String, String)>| {
        let messages: Vec<_> = chat.into_iter().map(|(role, content)| Message::new(role, content)).collect();
        or_error(tokenizer.render_chat(&messages).map(Value::from))
    };
    Ok(chats.into_iter().map(render).collect())
}

fn tokenize(source: &Source, request: &Value) -> Result<Value> {
    let tokenizer = Tokenizer::from_pretrained(source)?;
    if let Some(folder) = request["save"].as_str() {
        tokenizer.save_pretrained(folder)?;
    }
    let texts: Vec<String> = from_value(request["texts"].clone()).map_err(Error::other)?;
    let ids: Vec<Vec<u32>> = from_value(request["ids"].clone()).map_err(Error::other)?;
    let limit: usize = from_value(request["limit"].clone()).map_err(Error::other)?;
    let pairs: Vec<_> = texts.iter().zip(texts.iter().rev()).collect();
    let stream = |ids: &Vec<u32>| {
        let mut stream = tokenizer.stream();
        let text = ids.iter().map(|&id| stream.push(id)).collect::<Result<String>>()?;
        Ok(text + &stream.finish()?)
    };
    let chat = || tokenizer.encode_chat(&[Message::user(&texts[0])]);
    Ok(json!({
        "ids": texts.iter().map(|text| tokenizer.encode(text)).collect::<Result<Vec<_>>>()?,
        "batch": tables(tokenizer.encode_batch(&texts)?),
        "pairs": tables(tokenizer.clone().truncate_to(limit).encode_pairs(&pairs)?),
        "decoded": ids.iter().map(|ids| tokenizer.decode(ids)).collect::<Result<Vec<_>>>()?,
        "streamed": ids.iter().map(stream).collect::<Result<Vec<_>>>()?,
        "eos": tokenizer.eos_id(),
        "chat": tokenizer.has_chat_template().then(chat).transpose()?,
    }))
}

/// The ids, the mask and the type ids, each flattened. Absent type ids are zeros, as they are to a model.
fn tables(tokens: Tokens) -> Value {
    let flat = |table: Option<Tensor>| table.unwrap_or(tokens.ids.zeros_like()).cast(DType::I64).to_vec::<i64>();
    json!([flat(Some(tokens.ids.clone())), flat(tokens.mask), flat(tokens.type_ids)])
}

fn generate(source: &Source, request: &Value) -> Result<Value> {
    let model = CausalLm::from_pretrained(source)?;
    if let Some(folder) = request["save"].as_str() {
        model.save_pretrained(folder)?;
    }
    let prompts: Vec<Vec<u32>> = from_value(request["prompts"].clone()).map_err(Error::other)?;
    manual_seed(0);
    Ok(json!(model.generate(&prompts, &GenerateOptions::new())?.finish()))
}
