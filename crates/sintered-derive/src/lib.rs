//! The derive macros of Sintered. Use them through the `sintered` crate: this one is internal and promises nothing.

mod record;
mod stateful;
mod tensors;

use proc_macro::TokenStream;
use syn::{DeriveInput, Error, parse_macro_input};

/// Implements `Module` and `Stateful` for a struct or an enum by walking its fields.
///
/// Fields take `#[module(skip)]`, `#[module(rename = "name")]` and `#[module(flatten)]`.
// `#[layer_kind]` is for the library's own layers, whose names are stable enough for checkpoints to record.
#[proc_macro_derive(Module, attributes(module, layer_kind))]
pub fn derive_module(input: TokenStream) -> TokenStream {
    stateful::module(&parse_macro_input!(input as DeriveInput)).unwrap_or_else(Error::into_compile_error).into()
}

/// Implements `Stateful` alone, for what has state and is not a network: an optimiser, a schedule, a whole run.
///
/// Fields take the same `#[module(..)]` options as with `#[derive(Module)]`.
#[proc_macro_derive(Stateful, attributes(module))]
pub fn derive_stateful(input: TokenStream) -> TokenStream {
    stateful::stateful(&parse_macro_input!(input as DeriveInput)).unwrap_or_else(Error::into_compile_error).into()
}

/// Implements `Tensors` for a struct or an enum whose fields do.
///
/// A field marked `#[tensors(skip)]` is left out, and is rebuilt as its `Default`. So it is hidden from a compiled
/// function, though not from a trainer's closure.
#[proc_macro_derive(Tensors, attributes(tensors))]
pub fn derive_tensors(input: TokenStream) -> TokenStream {
    tensors::tensors(&parse_macro_input!(input as DeriveInput)).unwrap_or_else(Error::into_compile_error).into()
}

#[cfg(test)]
mod tests {
    use syn::parse_quote;

    use super::*;

    #[test]
    fn module_mistakes_are_refused_with_their_remedy() {
        let cases: [(DeriveInput, &str); 8] = [
            (parse_quote! { struct A { mask: Tensor } }, "`Buffer`"),
            (parse_quote! { struct A { masks: Vec<Option<sintered::Tensor>> } }, "`Buffer`"),
            (parse_quote! { enum A { B(Tensor) } }, "`Buffer`"),
            (parse_quote! { struct A { #[module(hide)] a: u8 } }, "`skip`, `flatten` or `rename"),
            (parse_quote! { struct A { #[module(rename = 3)] a: u8 } }, "string literal"),
            (parse_quote! { struct A { #[module(rename = "b")] a: Param, b: Param } }, "two fields are named `b`"),
            (parse_quote! { #[module(skip)] struct A { a: u8 } }, "belongs on a field"),
            (parse_quote! { union A { a: u8 } }, "union"),
        ];
        for (input, expected) in cases {
            let message = stateful::module(&input).unwrap_err().to_string();
            assert!(message.contains(expected), "{message:?} lacks {expected:?}");
        }
    }

    #[test]
    fn a_skipped_tensor_is_allowed() {
        assert!(stateful::module(&parse_quote! { struct A { #[module(skip)] mask: Tensor } }).is_ok());
    }

    #[test]
    fn tensors_takes_only_skip() {
        let error = tensors::tensors(&parse_quote! { struct A { #[tensors(rename = "b")] a: Tensor } }).unwrap_err();
        assert_eq!(error.to_string(), "expected `skip`");
    }
}
