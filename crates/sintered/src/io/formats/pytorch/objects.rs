//! The Python objects that a file of weights may hold, and the list of names that may make them.
//!
//! Nothing here runs code. Each of the known names just builds plain data. Any other name, and whatever is made by
//! calling it, is a placeholder that only remembers the name.

use std::io;
use std::ops::Index;

use foldhash::HashMap;
use sintered_ir::Layout;

use crate::DType;
use crate::io::encoding::ElementType;
use crate::io::error::invalid;
use crate::io::float8::Float8;

/// A tensor takes about 15 objects.
const MAX_OBJECTS: usize = 4_000_000;

/// What `torch` calls a type of element.
pub(super) struct TorchType {
    pub element: ElementType,
    pub dtype: &'static str,
    /// The class of its storage. The newer types have none.
    pub storage: Option<&'static str>,
}

pub(super) const TORCH_TYPES: [TorchType; 18] = [
    TorchType { element: ElementType::Plain(DType::F32), dtype: "float32", storage: Some("FloatStorage") },
    TorchType { element: ElementType::Plain(DType::F64), dtype: "float64", storage: Some("DoubleStorage") },
    TorchType { element: ElementType::Plain(DType::BF16), dtype: "bfloat16", storage: Some("BFloat16Storage") },
    TorchType { element: ElementType::Plain(DType::F16), dtype: "float16", storage: Some("HalfStorage") },
    TorchType { element: ElementType::Plain(DType::I64), dtype: "int64", storage: Some("LongStorage") },
    TorchType { element: ElementType::Plain(DType::I32), dtype: "int32", storage: Some("IntStorage") },
    TorchType { element: ElementType::Plain(DType::U8), dtype: "uint8", storage: Some("ByteStorage") },
    TorchType { element: ElementType::Plain(DType::Bool), dtype: "bool", storage: Some("BoolStorage") },
    TorchType { element: ElementType::I8, dtype: "int8", storage: Some("CharStorage") },
    TorchType { element: ElementType::I16, dtype: "int16", storage: Some("ShortStorage") },
    TorchType { element: ElementType::U16, dtype: "uint16", storage: None },
    TorchType { element: ElementType::U32, dtype: "uint32", storage: None },
    TorchType { element: ElementType::U64, dtype: "uint64", storage: None },
    TorchType { element: ElementType::F8(Float8::E4M3), dtype: "float8_e4m3fn", storage: None },
    TorchType { element: ElementType::F8(Float8::E5M2), dtype: "float8_e5m2", storage: None },
    TorchType { element: ElementType::F8(Float8::E4M3Fnuz), dtype: "float8_e4m3fnuz", storage: None },
    TorchType { element: ElementType::F8(Float8::E5M2Fnuz), dtype: "float8_e5m2fnuz", storage: None },
    TorchType { element: ElementType::F8(Float8::E8M0), dtype: "float8_e8m0fnu", storage: None },
];

/// The classes of storage that no tensor can hold, with the bytes of an element. A legacy file needs those to
/// find the next storage.
const UNSUPPORTED_STORAGES: [(&str, usize); 7] = [
    ("ComplexFloatStorage", 8),
    ("ComplexDoubleStorage", 16),
    ("QInt8Storage", 1),
    ("QUInt8Storage", 1),
    ("QInt32Storage", 4),
    ("QUInt4x2Storage", 1),
    ("QUInt2x4Storage", 1),
];

/// Objects refer to one another by position, so that a cycle leaks nothing and deep nesting cannot overflow the stack.
pub(super) type ObjectId = u32;

pub(super) enum Object<'a> {
    /// `None`, bytes, or some other value that holds no tensor and that nobody asks for.
    Ignored,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    /// A tuple, a list or a set.
    Sequence(Vec<ObjectId>),
    /// Keys and values in turn.
    Dict(Vec<ObjectId>),
    /// A function or a class that is known.
    Constructor(Constructor),
    /// A dtype, or a class of storage.
    Type(ElementType),
    /// The values that tensors are views of. They lie outside the pickle, under this key.
    Storage {
        class: ObjectId,
        key: &'a str,
    },
    Tensor(Box<PickledTensor<'a>>),
    /// A name that is not known, or anything made by calling it.
    Unsupported(Box<Unsupported<'a>>),
}

/// What cannot be read as a tensor, and is passed over.
#[derive(Clone, Copy)]
pub(super) enum Unsupported<'a> {
    /// A name in a module.
    Named(&'a str, &'a str),
    /// A tensor whose values are to be negated when they are used.
    NegatedView,
}

impl Unsupported<'_> {
    /// Why it is passed over.
    pub fn reason(self) -> String {
        let Self::Named(module, name) = self else {
            return "it holds a lazily negated view; save the tensor's `clone()`".into();
        };
        // The name comes from the file, so it may be long and hold control characters.
        let escaped = format!("{module:.200}.{name:.200}").escape_debug().to_string();
        format!(
            "it holds a pickled `{escaped:.200}`, but only dense tensors of real numbers, plain values and their containers \
             are read; of a model, save the `state_dict()`"
        )
    }
}

/// What calling a known name gives.
#[derive(Clone, Copy)]
pub(super) enum Constructor {
    Dict,
    FirstArgument,
    Tensor,
    /// A tensor whose dtype is an argument, and not that of its storage.
    TypedTensor,
    /// A tensor that has attributes or a subclass. Its first and third arguments are the call that makes the plain one.
    WrappedTensor,
    Ignored,
}

/// A view of a storage.
pub(super) struct PickledTensor<'a> {
    pub storage_key: &'a str,
    pub element: ElementType,
    /// Where it starts in the storage, in elements.
    pub offset: usize,
    pub layout: Layout,
}

impl<'a> Object<'a> {
    /// The object for a name in a module.
    pub fn named(module: &'a str, name: &'a str) -> Self {
        if matches!(module, "torch" | "torch.cuda")
            && let Some(known) = TORCH_TYPES.iter().find(|known| known.dtype == name || known.storage == Some(name))
        {
            return Self::Type(known.element);
        }
        Self::Constructor(match (module, name) {
            ("torch.storage", "UntypedStorage") => return Self::Type(ElementType::Plain(DType::U8)),
            ("collections", "OrderedDict" | "Counter") => Constructor::Dict,
            ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2") => Constructor::Tensor,
            ("torch._utils", "_rebuild_tensor_v3") => Constructor::TypedTensor,
            ("torch._tensor", "_rebuild_from_type" | "_rebuild_from_type_v2") => Constructor::WrappedTensor,
            ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state")
            | ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor")
            | ("torch.torch_version", "TorchVersion")
            | ("torch", "Size")
            | ("builtins" | "__builtin__", "set") => Constructor::FirstArgument,
            ("torch", "device")
            | ("_codecs", "encode")
            | ("builtins" | "__builtin__", "bytes" | "bytearray" | "complex")
            | ("numpy", "dtype")
            | ("numpy.core.multiarray" | "numpy._core.multiarray", "scalar") => Constructor::Ignored,
            _ => return Self::Unsupported(Box::new(Unsupported::Named(module, name))),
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

/// All the objects of one pickle.
#[derive(Default)]
pub(super) struct Objects<'a>(Vec<Object<'a>>);

impl<'a> Index<ObjectId> for Objects<'a> {
    type Output = Object<'a>;

    fn index(&self, id: ObjectId) -> &Object<'a> {
        &self.0[id as usize]
    }
}

pub(super) fn damaged(what: &str) -> io::Error {
    invalid(format!("its pickle is damaged: {what}"))
}

impl<'a> Objects<'a> {
    pub fn add(&mut self, object: Object<'a>) -> io::Result<ObjectId> {
        if self.0.len() == MAX_OBJECTS {
            return Err(invalid(format!("its pickle is above the limit of {MAX_OBJECTS} objects")));
        }
        self.0.push(object);
        Ok(self.0.len() as ObjectId - 1)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Appends to a list or a set, or adds keys and values to a dict. An unknown object that is given items is of a
    /// subclass of these, such as `defaultdict`, and is read as the plain container.
    pub fn extend(&mut self, container: ObjectId, more: &[ObjectId], are_pairs: bool) -> io::Result<()> {
        match &mut self.0[container as usize] {
            Object::Sequence(items) if !are_pairs => items.extend_from_slice(more),
            Object::Dict(items) if are_pairs && more.len().is_multiple_of(2) => items.extend_from_slice(more),
            unsupported @ Object::Unsupported(_) if !are_pairs => *unsupported = Object::Sequence(more.into()),
            unsupported @ Object::Unsupported(_) if more.len().is_multiple_of(2) => {
                *unsupported = Object::Dict(more.into())
            }
            _ => return Err(damaged("items do not fit their container")),
        }
        Ok(())
    }

    pub fn items(&self, id: ObjectId) -> io::Result<&[ObjectId]> {
        if let Object::Sequence(items) = &self[id] { Ok(items) } else { Err(damaged("expected a tuple")) }
    }

    pub fn text(&self, id: ObjectId) -> io::Result<&'a str> {
        if let Object::Text(text) = self[id] { Ok(text) } else { Err(damaged("expected a string")) }
    }

    fn size(&self, id: ObjectId) -> io::Result<usize> {
        let size = if let Object::Int(size) = self[id] { usize::try_from(size).ok() } else { None };
        size.ok_or_else(|| damaged("expected a size"))
    }

    fn sizes(&self, id: ObjectId) -> io::Result<Vec<usize>> {
        let items = self.items(id)?;
        let mut sizes = Vec::new();
        // One axis too many is enough for the layout to be refused.
        for &size in &items[..items.len().min(sintered_ir::MAX_RANK + 1)] {
            sizes.push(self.size(size)?);
        }
        Ok(sizes)
    }

    /// What a reference to something outside the pickle stands for: `("storage", class, key, device, length)` or, in a
    /// legacy file, `("module", class, file, source)`.
    pub fn persistent(&mut self, reference: ObjectId) -> io::Result<ObjectId> {
        match *self.items(reference)? {
            [_, _, _, _, _, part] if !matches!(self[part], Object::Ignored) => {
                Err(invalid("it is from before PyTorch 0.4; load it in PyTorch and save it again".into()))
            }
            [tag, class, key, _, _, ..] if self.text(tag)? == "storage" => {
                self.add(Object::Storage { class, key: self.text(key)? })
            }
            [tag, class, ..] if self.text(tag)? == "module" => Ok(class),
            _ => Err(damaged("it refers to something other than a storage")),
        }
    }

    /// The bytes of one element of each storage, by its key.
    pub fn element_sizes(&self) -> HashMap<String, usize> {
        let mut sizes = HashMap::default();
        for object in &self.0 {
            if let Object::Storage { class, key } = *object
                && let Some(size) = self.element_size(class)
            {
                sizes.insert(key.to_owned(), size);
            }
        }
        sizes
    }

    fn element_size(&self, storage_class: ObjectId) -> Option<usize> {
        match &self[storage_class] {
            Object::Type(element) => Some(element.size()),
            Object::Unsupported(class) => {
                let Unsupported::Named(_, name) = **class else { return None };
                let (_, size) = UNSUPPORTED_STORAGES.iter().find(|(known, _)| *known == name)?;
                Some(*size)
            }
            _ => None,
        }
    }

    /// The object that calling `callee` with the tuple `arguments` would give in Python.
    pub fn call(&mut self, mut callee: ObjectId, mut arguments: ObjectId) -> io::Result<ObjectId> {
        if let &[inner_callee, _, inner_arguments, _] = self.items(arguments)?
            && matches!(self[callee], Object::Constructor(Constructor::WrappedTensor))
        {
            (callee, arguments) = (inner_callee, inner_arguments);
        }
        let constructor = match &self[callee] {
            Object::Constructor(constructor) => *constructor,
            Object::Unsupported(unsupported) => return self.add(Object::Unsupported(unsupported.clone())),
            _ => return Err(damaged("it calls what is not a function")),
        };
        let object = match (constructor, self.items(arguments)?) {
            (Constructor::Ignored, _) => Object::Ignored,
            (Constructor::Dict, []) => Object::Dict(Vec::new()),
            (Constructor::Dict, &[dict]) if matches!(self[dict], Object::Dict(_)) => return Ok(dict),
            (Constructor::Dict, &[pairs]) => return self.turn_into_dict(pairs),
            (Constructor::FirstArgument, &[first, ..]) => return Ok(first),
            // The two arguments after the strides are `requires_grad` and the backward hooks.
            (Constructor::Tensor, &[storage, offset, shape, strides, ref rest @ ..]) => {
                let flags = rest.get(2).copied();
                self.tensor(TensorArguments { storage, offset, shape, strides, dtype: None, flags })?
            }
            (Constructor::TypedTensor, &[storage, offset, shape, strides, _, _, dtype, ref rest @ ..]) => {
                let flags = rest.first().copied();
                self.tensor(TensorArguments { storage, offset, shape, strides, dtype: Some(dtype), flags })?
            }
            _ => return Err(damaged("a call has the wrong arguments")),
        };
        self.add(object)
    }

    /// Python 2 gives an ordered dict as a list of pairs. The list itself becomes the dict, so that a small pickle
    /// cannot have it copied many times.
    fn turn_into_dict(&mut self, list: ObjectId) -> io::Result<ObjectId> {
        let mut keys_and_values = Vec::new();
        for &pair in self.items(list)? {
            match self.items(pair) {
                Ok(pair @ [_, _]) => keys_and_values.extend_from_slice(pair),
                _ => return Err(damaged("expected pairs")),
            }
        }
        self.0[list as usize] = Object::Dict(keys_and_values);
        Ok(list)
    }

    fn tensor(&self, arguments: TensorArguments) -> io::Result<Object<'a>> {
        let TensorArguments { storage, offset, shape, strides, dtype, flags } = arguments;
        let Object::Storage { class, key } = self[storage] else { return Err(damaged("expected a storage")) };
        let element = match &self[dtype.unwrap_or(class)] {
            Object::Type(element) => *element,
            Object::Unsupported(unsupported) => return Ok(Object::Unsupported(unsupported.clone())),
            _ => return Err(damaged("expected a dtype")),
        };
        if let Some(flags) = flags
            && matches!(&self[flags], Object::Dict(flags) if !flags.is_empty())
        {
            return Ok(Object::Unsupported(Box::new(Unsupported::NegatedView)));
        }
        let layout = Layout::strided(&self.sizes(shape)?, &self.sizes(strides)?).map_err(|why| damaged(&why.0))?;
        Ok(Object::Tensor(Box::new(PickledTensor { storage_key: key, element, offset: self.size(offset)?, layout })))
    }
}

/// What `torch._utils._rebuild_tensor` and its later versions are given.
struct TensorArguments {
    storage: ObjectId,
    offset: ObjectId,
    shape: ObjectId,
    strides: ObjectId,
    /// If there is none, the tensor has the dtype of its storage.
    dtype: Option<ObjectId>,
    /// A dict that is empty unless the tensor is lazily negated or conjugated.
    flags: Option<ObjectId>,
}
