//! The Python objects that a file of weights may hold, and the list of names that may make them.
//!
//! Nothing here runs code. Each of the known names just builds plain data. Any other name, and whatever is made by calling
//! it, is a placeholder that only remembers the name.

use std::collections::BTreeMap;
use std::io;
use std::ops::Index;

use sintered_core::internal::sorting::by_name;
use sintered_ir::Layout;

use crate::DType;
use crate::io::encoding::Scalar;
use crate::io::float8::Float8;
use crate::io::invalid;

/// A tensor takes about 15.
const MAX_OBJECTS: usize = 4_000_000;

/// Each type's name in `torch`, and that of its storage class if it has one.
pub(super) const SCALARS: [(Scalar, &str, Option<&str>); 18] = [
    (Scalar::Plain(DType::F32), "float32", Some("FloatStorage")),
    (Scalar::Plain(DType::F64), "float64", Some("DoubleStorage")),
    (Scalar::Plain(DType::BF16), "bfloat16", Some("BFloat16Storage")),
    (Scalar::Plain(DType::F16), "float16", Some("HalfStorage")),
    (Scalar::Plain(DType::I64), "int64", Some("LongStorage")),
    (Scalar::Plain(DType::I32), "int32", Some("IntStorage")),
    (Scalar::Plain(DType::U8), "uint8", Some("ByteStorage")),
    (Scalar::Plain(DType::Bool), "bool", Some("BoolStorage")),
    (Scalar::I8, "int8", Some("CharStorage")),
    (Scalar::I16, "int16", Some("ShortStorage")),
    (Scalar::U16, "uint16", None),
    (Scalar::U32, "uint32", None),
    (Scalar::U64, "uint64", None),
    (Scalar::F8(Float8::E4M3), "float8_e4m3fn", None),
    (Scalar::F8(Float8::E5M2), "float8_e5m2", None),
    (Scalar::F8(Float8::E4M3Fnuz), "float8_e4m3fnuz", None),
    (Scalar::F8(Float8::E5M2Fnuz), "float8_e5m2fnuz", None),
    (Scalar::F8(Float8::E8M0), "float8_e8m0fnu", None),
];

/// The classes of storage that no tensor can hold, with the bytes of an element. A file of the old form needs those to
/// find the next storage.
const FOREIGN_STORAGES: [(&str, usize); 7] = [
    ("ComplexFloatStorage", 8),
    ("ComplexDoubleStorage", 16),
    ("QInt8Storage", 1),
    ("QUInt8Storage", 1),
    ("QInt32Storage", 4),
    ("QUInt4x2Storage", 1),
    ("QUInt2x4Storage", 1),
];

/// Objects refer to one another by position, so that neither cycles nor depth can hurt.
pub(super) type Id = u32;

pub(super) enum Object<'a> {
    /// `None`, bytes, or some other value that holds no tensor and that nobody asks for.
    Inert,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Maker(Maker),
    /// A dtype, or a class of storage.
    Type(Scalar),
    /// With its class and its key.
    Storage(Id, &'a str),
    Tensor(Box<View<'a>>),
    /// A name that is not known, or anything made by calling it.
    Foreign(Box<Foreign<'a>>),
}

#[derive(Clone, Copy)]
pub(super) enum Foreign<'a> {
    /// A name in a module.
    Named(&'a str, &'a str),
    /// A tensor whose values are to be negated when they are used.
    NegatedView,
}

impl Foreign<'_> {
    /// Why it is passed over.
    pub fn reason(self) -> String {
        let Self::Named(module, name) = self else {
            return "it holds a lazily negated view; save the tensor's `clone()`".into();
        };
        let name: String = format!("{module}.{name}").escape_debug().take(200).collect();
        format!(
            "it holds a pickled `{name}`, but only dense tensors of real numbers, plain values and their containers \
             are read; of a model, save the `state_dict()`"
        )
    }
}

/// What calling a known name gives.
#[derive(Clone, Copy)]
pub(super) enum Maker {
    Dict,
    FirstArgument,
    Tensor,
    /// A tensor whose dtype is an argument, and not that of its storage.
    TypedTensor,
    /// A tensor that has attributes or a subclass. Its first and third arguments are the call that makes the plain one.
    WrappedTensor,
    Inert,
}

pub(super) struct View<'a> {
    pub storage: &'a str,
    pub scalar: Scalar,
    /// In elements.
    pub offset: usize,
    pub layout: Layout,
}

impl<'a> Object<'a> {
    /// The object for a name in a module.
    pub fn named(module: &'a str, name: &'a str) -> Self {
        let scalar = SCALARS.iter().find(|&&(_, dtype, storage)| name == dtype || Some(name) == storage);
        Self::Maker(match (module, name, scalar) {
            ("torch" | "torch.cuda", _, Some(&(scalar, ..))) => return Self::Type(scalar),
            ("torch.storage", "UntypedStorage", _) => return Self::Type(Scalar::Plain(DType::U8)),
            ("collections", "OrderedDict" | "Counter", _) => Maker::Dict,
            ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2", _) => Maker::Tensor,
            ("torch._utils", "_rebuild_tensor_v3", _) => Maker::TypedTensor,
            ("torch._tensor", "_rebuild_from_type" | "_rebuild_from_type_v2", _) => Maker::WrappedTensor,
            ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state", _)
            | ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor", _)
            | ("torch.torch_version", "TorchVersion", _)
            | ("torch", "Size", _)
            | ("builtins" | "__builtin__", "set", _) => Maker::FirstArgument,
            ("torch", "device", _)
            | ("_codecs", "encode", _)
            | ("builtins" | "__builtin__", "bytes" | "bytearray" | "complex", _)
            | ("numpy", "dtype", _)
            | ("numpy.core.multiarray" | "numpy._core.multiarray", "scalar", _) => Maker::Inert,
            _ => return Self::Foreign(Box::new(Foreign::Named(module, name))),
        })
    }

    /// A number, a `bool` or a string as text.
    pub fn to_text(&self) -> Option<String> {
        match self {
            Self::Bool(value) => Some(value.to_string()),
            Self::Int(value) => Some(value.to_string()),
            Self::Float(value) => Some(format!("{value:?}")),
            Self::Text(value) => Some((*value).to_owned()),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Objects<'a>(Vec<Object<'a>>);

impl<'a> Index<Id> for Objects<'a> {
    type Output = Object<'a>;

    fn index(&self, id: Id) -> &Object<'a> {
        &self.0[id as usize]
    }
}

pub(super) fn damaged(what: &str) -> io::Error {
    invalid(format!("its pickle is damaged: {what}"))
}

impl<'a> Objects<'a> {
    pub fn add(&mut self, object: Object<'a>) -> io::Result<Id> {
        if self.0.len() == MAX_OBJECTS {
            return Err(invalid(format!("its pickle is above the limit of {MAX_OBJECTS} objects")));
        }
        self.0.push(object);
        Ok(self.0.len() as Id - 1)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Appends to a list or a set, or adds keys and values to a dict. A foreign object that is given items is of a
    /// subclass of these, such as `defaultdict`, and is read as the plain container.
    pub fn extend(&mut self, container: Id, more: &[Id], are_pairs: bool) -> io::Result<()> {
        match &mut self.0[container as usize] {
            Object::Sequence(items) if !are_pairs => items.extend(more),
            Object::Dict(items) if are_pairs && more.len().is_multiple_of(2) => items.extend(more),
            foreign @ Object::Foreign(_) if !are_pairs => *foreign = Object::Sequence(more.into()),
            foreign @ Object::Foreign(_) if more.len().is_multiple_of(2) => *foreign = Object::Dict(more.into()),
            _ => return Err(damaged("items do not fit their container")),
        }
        Ok(())
    }

    pub fn items(&self, id: Id) -> io::Result<&[Id]> {
        if let Object::Sequence(items) = &self[id] { Ok(items) } else { Err(damaged("expected a tuple")) }
    }

    pub fn text(&self, id: Id) -> io::Result<&'a str> {
        if let Object::Text(text) = self[id] { Ok(text) } else { Err(damaged("expected a string")) }
    }

    fn size(&self, id: Id) -> io::Result<usize> {
        let size = if let Object::Int(size) = self[id] { usize::try_from(size).ok() } else { None };
        size.ok_or_else(|| damaged("expected a size"))
    }

    fn sizes(&self, id: Id) -> io::Result<Vec<usize>> {
        self.items(id)?.iter().take(sintered_ir::MAX_RANK + 1).map(|&size| self.size(size)).collect()
    }

    /// What a reference to something outside the pickle stands for: `("storage", class, key, device, length)` or, in a file
    /// of the old form, `("module", class, file, source)`.
    pub fn persistent(&mut self, reference: Id) -> io::Result<Id> {
        match *self.items(reference)? {
            [_, _, _, _, _, part] if !matches!(self[part], Object::Inert) => {
                Err(invalid("it is from before PyTorch 0.4; load it in PyTorch and save it again".into()))
            }
            [tag, class, key, _, _, ..] if self.text(tag)? == "storage" => {
                self.add(Object::Storage(class, self.text(key)?))
            }
            [tag, class, ..] if self.text(tag)? == "module" => Ok(class),
            _ => Err(damaged("it refers to something other than a storage")),
        }
    }

    /// The bytes of one element of each storage.
    pub fn element_sizes(&self) -> BTreeMap<&'a str, usize> {
        let size_of = |class: Id| match &self[class] {
            Object::Type(scalar) => Some(scalar.size()),
            Object::Foreign(foreign) => {
                let is_it = |known: &str| matches!(**foreign, Foreign::Named(_, name) if name == known);
                FOREIGN_STORAGES.iter().find(|storage| is_it(storage.0)).map(|storage| storage.1)
            }
            _ => None,
        };
        let size = |object: &Object<'a>| match *object {
            Object::Storage(class, key) => Some((key, size_of(class)?)),
            _ => None,
        };
        by_name(self.0.iter().filter_map(size))
    }

    pub fn call(&mut self, mut maker: Id, mut arguments: Id) -> io::Result<Id> {
        if let (Object::Maker(Maker::WrappedTensor), &[inner, _, inner_arguments, _]) =
            (&self[maker], self.items(arguments)?)
        {
            (maker, arguments) = (inner, inner_arguments);
        }
        let maker = match &self[maker] {
            Object::Maker(maker) => *maker,
            Object::Foreign(foreign) => return self.add(Object::Foreign(foreign.clone())),
            _ => return Err(damaged("it calls what is not a function")),
        };
        let object = match (maker, self.items(arguments)?) {
            (Maker::Inert, _) => Object::Inert,
            (Maker::Dict, []) => Object::Dict(Vec::new()),
            (Maker::Dict, &[dict]) if matches!(self[dict], Object::Dict(_)) => return Ok(dict),
            // Python 2 gives an ordered dict as a list of pairs. It is taken, so that it cannot be copied many times.
            (Maker::Dict, &[list]) => {
                let pairs = self.items(list)?.iter().map(|&pair| <[Id; 2]>::try_from(self.items(pair).ok()?).ok());
                let pairs: Vec<_> = pairs.collect::<Option<_>>().ok_or_else(|| damaged("expected pairs"))?;
                self.0[list as usize] = Object::Dict(pairs.into_flattened());
                return Ok(list);
            }
            (Maker::FirstArgument, &[first, ..]) => return Ok(first),
            (Maker::Tensor, &[storage, offset, shape, strides, ref rest @ ..]) => {
                self.tensor([storage, offset, shape, strides], None, rest.get(2))?
            }
            (Maker::TypedTensor, &[storage, offset, shape, strides, _, _, dtype, ref rest @ ..]) => {
                self.tensor([storage, offset, shape, strides], Some(dtype), rest.first())?
            }
            _ => return Err(damaged("a call has the wrong arguments")),
        };
        self.add(object)
    }

    fn tensor(&self, parts: [Id; 4], dtype: Option<Id>, flags: Option<&Id>) -> io::Result<Object<'a>> {
        let [storage, offset, shape, strides] = parts;
        let Object::Storage(class, storage) = self[storage] else { return Err(damaged("expected a storage")) };
        let scalar = match &self[dtype.unwrap_or(class)] {
            Object::Type(scalar) => *scalar,
            Object::Foreign(foreign) => return Ok(Object::Foreign(foreign.clone())),
            _ => return Err(damaged("expected a dtype")),
        };
        if flags.is_some_and(|&flags| matches!(&self[flags], Object::Dict(flags) if !flags.is_empty())) {
            return Ok(Object::Foreign(Box::new(Foreign::NegatedView)));
        }
        let layout = Layout::strided(&self.sizes(shape)?, &self.sizes(strides)?).map_err(|why| damaged(&why.0))?;
        Ok(Object::Tensor(Box::new(View { storage, scalar, offset: self.size(offset)?, layout })))
    }
}
