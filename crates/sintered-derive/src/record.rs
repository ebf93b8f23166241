//! One view of structs and enums, as variants with fields, and the code that takes them apart and builds them.

use proc_macro2::{Ident, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::meta::ParseNestedMeta;
use syn::{Attribute, Data, DeriveInput, Error, Fields, Generics, Member, Result, Type, parse_quote};

/// The options of a field, and how to read one from its attribute.
pub struct Syntax {
    pub attribute: &'static str,
    pub option: fn(&mut Field<'_>, ParseNestedMeta<'_>) -> Result<()>,
}

pub struct Field<'a> {
    member: Member,
    pub ty: &'a Type,
    /// The variable that [`Variant::pattern`] binds it to.
    pub binding: Ident,
    /// Its part of a dotted name. Empty if it adds none.
    pub name: String,
    pub skip: bool,
}

/// A struct, or one variant of an enum.
pub struct Variant<'a> {
    path: TokenStream,
    pub fields: Vec<Field<'a>>,
}

impl<'a> Variant<'a> {
    pub fn all(input: &'a DeriveInput, syntax: &Syntax) -> Result<Vec<Self>> {
        refuse_options(&input.attrs, syntax)?;
        match &input.data {
            Data::Struct(data) => Ok(vec![Self::new(quote!(Self), &data.fields, syntax)?]),
            Data::Enum(data) => {
                let read = |variant: &'a syn::Variant| {
                    refuse_options(&variant.attrs, syntax)?;
                    let name = &variant.ident;
                    Self::new(quote!(Self::#name), &variant.fields, syntax)
                };
                data.variants.iter().map(read).collect()
            }
            Data::Union(_) => Err(Error::new_spanned(&input.ident, "a union cannot be walked; use an enum")),
        }
    }

    fn new(path: TokenStream, fields: &'a Fields, syntax: &Syntax) -> Result<Self> {
        let read = |(index, (source, member)): (usize, (&'a syn::Field, Member))| {
            let name = match &source.ident {
                Some(name) => name.unraw().to_string(),
                None if fields.len() == 1 => String::new(),
                None => index.to_string(),
            };
            let mut field = Field { member, ty: &source.ty, binding: format_ident!("field{index}"), name, skip: false };
            for attribute in source.attrs.iter().filter(|attribute| attribute.path().is_ident(syntax.attribute)) {
                attribute.parse_nested_meta(|meta| (syntax.option)(&mut field, meta))?;
            }
            Ok(field)
        };
        Ok(Self { path, fields: fields.iter().zip(fields.members()).enumerate().map(read).collect::<Result<_>>()? })
    }

    /// The fields that are not skipped.
    pub fn walked(&self) -> impl Iterator<Item = &Field<'a>> {
        self.fields.iter().filter(|field| !field.skip)
    }

    /// An expression that builds this variant.
    pub fn build(&self, value: impl Fn(&Field<'a>) -> TokenStream) -> TokenStream {
        let (path, members) = (&self.path, self.fields.iter().map(|field| &field.member));
        let values = self.fields.iter().map(value);
        quote!(#path { #(#members: #values),* })
    }

    /// A pattern for `*self` that binds every field with `mode`, `ref` or `ref mut`.
    pub fn pattern(&self, mode: &TokenStream) -> TokenStream {
        self.build(|Field { binding, .. }| quote!(#mode #binding))
    }
}

fn refuse_options(attributes: &[Attribute], syntax: &Syntax) -> Result<()> {
    match attributes.iter().find(|attribute| attribute.path().is_ident(syntax.attribute)) {
        Some(attribute) => Err(Error::new_spanned(attribute, format!("`{}(..)` belongs on a field", syntax.attribute))),
        None => Ok(()),
    }
}

/// Whether `name` occurs in `ty`, unless that is a marker that holds nothing.
pub fn holds(ty: &Type, name: &Ident) -> bool {
    fn search(tokens: TokenStream, name: &Ident) -> bool {
        tokens.into_iter().any(|token| match token {
            TokenTree::Ident(ident) => ident == *name,
            TokenTree::Group(group) => search(group.stream(), name),
            _ => false,
        })
    }
    let marker =
        matches!(ty, Type::Path(ty) if ty.path.segments.last().is_some_and(|last| last.ident == "PhantomData"));
    !marker && search(ty.to_token_stream(), name)
}

/// The type's generics, with `bound` on each type parameter that a walked field holds.
///
/// Bounding the parameters, not the fields' types, lets a type contain itself.
pub fn bounded(input: &DeriveInput, variants: &[Variant<'_>], bound: &TokenStream) -> Generics {
    let mut generics = input.generics.clone();
    for name in input.generics.type_params().map(|parameter| &parameter.ident) {
        if variants.iter().flat_map(Variant::walked).any(|field| holds(field.ty, name)) {
            generics.make_where_clause().predicates.push(parse_quote!(#name: #bound));
        }
    }
    generics
}
