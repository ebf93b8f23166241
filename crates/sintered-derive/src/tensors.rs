//! `#[derive(Tensors)]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Data, DeriveInput, Result, parse_quote};

use crate::record::{Field, Syntax, Variant, bounded};

const SYNTAX: Syntax = Syntax {
    attribute: "tensors",
    option: |field, meta| {
        field.skip = meta.path.is_ident("skip");
        if field.skip { Ok(()) } else { Err(meta.error("expected `skip`")) }
    },
};

pub fn tensors(input: &DeriveInput) -> Result<TokenStream> {
    let variants = Variant::all(input, &SYNTAX)?;
    let tensors = quote!(::sintered::Tensors);
    let call = |variant: &Variant<'_>, method: TokenStream, argument: TokenStream| -> TokenStream {
        let call = |Field { ty, binding, .. }: &Field<'_>| quote!(<#ty as #tensors>::#method(#binding, #argument););
        variant.walked().map(call).collect()
    };

    // An enum writes its variant's number first.
    let tagged = matches!(input.data, Data::Enum(_));
    let flattens = variants.iter().enumerate().map(|(tag, variant)| {
        let tag = tagged.then(|| quote!(#tensors::flatten(&#tag, flat);));
        let (pattern, fields) = (variant.pattern(&quote!(ref)), call(variant, quote!(flatten), quote!(flat)));
        quote!(#pattern => { #tag #fields })
    });
    let visits = variants.iter().map(|variant| {
        let (pattern, fields) = (variant.pattern(&quote!(ref mut)), call(variant, quote!(for_each_tensor), quote!(f)));
        quote!(#pattern => { #fields })
    });
    let (tags, tag) =
        (0..variants.len(), if tagged { quote!(<usize as #tensors>::rebuild(reader)) } else { quote!(0) });
    let rebuilds = variants.iter().map(|variant| {
        variant.build(|Field { ty, skip, .. }| match skip {
            true => quote!(<#ty as ::core::default::Default>::default()),
            false => quote!(<#ty as #tensors>::rebuild(reader)),
        })
    });

    let (name, mut generics) = (&input.ident, bounded(input, &variants, &tensors));
    for Field { ty, .. } in variants.iter().flat_map(|variant| &variant.fields).filter(|field| field.skip) {
        generics.make_where_clause().predicates.push(parse_quote!(#ty: ::core::default::Default));
    }
    let (parameters, arguments, bounds) = generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        #[allow(unused_variables)]
        impl #parameters #tensors for #name #arguments #bounds {
            fn flatten(&self, flat: &mut ::sintered::container::Flat) {
                match *self { #(#flattens)* }
            }

            fn rebuild(reader: &mut ::sintered::container::FlatReader<'_>) -> Self {
                match #tag {
                    #(#tags => #rebuilds,)*
                    tag => ::core::panic!("rebuild: `{}` has no variant {tag}", ::core::stringify!(#name)),
                }
            }

            fn for_each_tensor(&mut self, f: &mut dyn ::core::ops::FnMut(&mut ::sintered::Tensor)) {
                match *self { #(#visits)* }
            }
        }
    })
}
