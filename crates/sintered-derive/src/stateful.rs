//! `#[derive(Stateful)]` and `#[derive(Module)]`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Error, Generics, LitStr, Result, parse_quote};

use crate::record::{Field, Syntax, Variant, bounded, holds};

const SYNTAX: Syntax = Syntax {
    attribute: "module",
    option: |field, meta| {
        if meta.path.is_ident("skip") {
            field.skip = true;
        } else if meta.path.is_ident("flatten") {
            field.name.clear();
        } else if meta.path.is_ident("rename") {
            field.name = meta.value()?.parse::<LitStr>()?.value();
        } else {
            return Err(meta.error("expected `skip`, `flatten` or `rename = \"name\"`"));
        }
        Ok(())
    },
};

pub fn module(input: &DeriveInput) -> Result<TokenStream> {
    let (stateful, name) = (stateful(input)?, &input.ident);
    let generics = generics(input, &Variant::all(input, &SYNTAX)?);
    let (parameters, arguments, bounds) = generics.split_for_impl();
    Ok(quote! {
        #stateful

        #[automatically_derived]
        impl #parameters ::sintered::Module for #name #arguments #bounds {}
    })
}

pub fn stateful(input: &DeriveInput) -> Result<TokenStream> {
    let variants = Variant::all(input, &SYNTAX)?;
    variants.iter().try_for_each(check)?;

    let patterns: Vec<_> = variants.iter().map(|variant| variant.pattern(&quote!(ref))).collect();
    let identities = identities(input);
    let visits = variants.iter().map(|variant| variant.walked().map(visit).collect::<TokenStream>());
    let copies = variants.iter().map(|variant| variant.build(copy));
    let (name, generics) = (&input.ident, generics(input, &variants));
    let (parameters, arguments, bounds) = generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        #[allow(unused_variables, unused_imports)]
        impl #parameters ::sintered::Stateful for #name #arguments #bounds {
            #[inline]
            fn visit_state(&self, visitor: &mut ::sintered::module::Visitor<'_>) {
                match *self { #(#patterns => { #identities #visits })* }
            }

            #[inline]
            fn copy_state(&self, copier: &mut ::sintered::module::Copier) -> Self {
                use ::sintered::module::skipped::{Cloned as _, Refused as _};
                match *self { #(#patterns => #copies,)* }
            }
        }
    })
}

/// For each variant, the code that tells a walk which one it is. A struct tells only if it is a layer of the library.
fn identities(input: &DeriveInput) -> Vec<TokenStream> {
    let Data::Enum(data) = &input.data else {
        let is_marked = input.attrs.iter().any(|attribute| attribute.path().is_ident("layer_kind"));
        let kind = input.ident.to_string();
        return vec![if is_marked { quote!(visitor.show_kind(#kind);) } else { quote!() }];
    };
    let names: Vec<_> = data.variants.iter().map(|variant| variant.ident.unraw().to_string()).collect();
    names.iter().map(|name| quote!(visitor.show_variant(#name, &[#(#names),*]);)).collect()
}

fn generics(input: &DeriveInput, variants: &[Variant<'_>]) -> Generics {
    let mut generics = bounded(input, variants, &quote!(::sintered::Stateful));
    if input.generics.type_params().next().is_some() {
        generics.make_where_clause().predicates.push(parse_quote!(Self: ::core::marker::Send + ::core::marker::Sync));
    }
    generics
}

fn check(variant: &Variant<'_>) -> Result<()> {
    for (index, Field { ty, name, .. }) in variant.walked().enumerate() {
        if holds(ty, &format_ident!("Tensor")) {
            let message = "a bare `Tensor` would be neither saved nor moved with its module; hold it in a `Buffer`, or \
                           in a `Param` to train it";
            return Err(Error::new_spanned(ty, message));
        }
        if !name.is_empty() && variant.walked().take(index).any(|earlier| earlier.name == *name) {
            return Err(Error::new_spanned(ty, format!("two fields are named `{name}`")));
        }
    }
    Ok(())
}

fn visit(Field { ty, binding, name, .. }: &Field<'_>) -> TokenStream {
    let visitor = quote!(visitor);
    quote_spanned!(ty.span()=> #visitor.child::<#ty>(#name, #binding);)
}

fn copy(Field { ty, binding, name, skip, .. }: &Field<'_>) -> TokenStream {
    if *skip {
        return quote!((&::sintered::module::skipped::Skipped(#binding)).duplicate(#name));
    }
    quote!(<#ty as ::sintered::Stateful>::copy_state(#binding, copier))
}
