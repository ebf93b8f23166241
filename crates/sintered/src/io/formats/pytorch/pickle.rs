//! The stack machine of Python's pickle format, for its binary protocols (2 to 5).

use std::io;

use foldhash::HashMap;

use super::objects::{Object, ObjectId, Objects, damaged};
use crate::io::error::invalid;
use crate::io::input::SliceScanner;

/// It is this large because a pickle holds any NumPy arrays that were saved beside the tensors.
pub(super) const MAX_PICKLE_BYTES: usize = 1 << 30;
/// Python writes lists and dicts a thousand items at a time, so only one huge tuple would need more.
const MAX_STACK: usize = 1 << 20;

/// The instructions, under the names that Python's `pickletools` gives them.
pub(super) mod code {
    macro_rules! codes {
        ($($name:ident = $code:expr),* $(,)?) => { $(pub const $name: u8 = $code;)* };
    }

    codes! {
        PROTO = 0x80, FRAME = 0x95, STOP = b'.', MARK = b'(', POP = b'0', POP_MARK = b'1',
        NONE = b'N', NEWTRUE = 0x88, NEWFALSE = 0x89, BINFLOAT = b'G',
        BININT = b'J', BININT1 = b'K', BININT2 = b'M', LONG1 = 0x8a, LONG4 = 0x8b,
        SHORT_BINUNICODE = 0x8c, BINUNICODE = b'X', BINUNICODE8 = 0x8d, SHORT_BINSTRING = b'U', BINSTRING = b'T',
        SHORT_BINBYTES = b'C', BINBYTES = b'B', BINBYTES8 = 0x8e, BYTEARRAY8 = 0x96,
        EMPTY_TUPLE = b')', TUPLE1 = 0x85, TUPLE2 = 0x86, TUPLE3 = 0x87, TUPLE = b't', FROZENSET = 0x91,
        EMPTY_LIST = b']', APPEND = b'a', APPENDS = b'e', EMPTY_SET = 0x8f, ADDITEMS = 0x90,
        EMPTY_DICT = b'}', SETITEM = b's', SETITEMS = b'u',
        BINPUT = b'q', LONG_BINPUT = b'r', MEMOIZE = 0x94, BINGET = b'h', LONG_BINGET = b'j',
        GLOBAL = b'c', STACK_GLOBAL = 0x93, REDUCE = b'R', NEWOBJ = 0x81, NEWOBJ_EX = 0x92, OBJ = b'o',
        BUILD = b'b', BINPERSID = b'Q',
    }
}

pub(super) struct ParsedPickle<'a> {
    pub objects: Objects<'a>,
    /// The object that was pickled, which holds the others.
    pub root: ObjectId,
}

/// Reads one pickle off the front of `bytes`.
pub(super) fn parse<'a>(bytes: &mut SliceScanner<'a>) -> io::Result<ParsedPickle<'a>> {
    let mut unpickler = Unpickler::default();
    let len_at_start = bytes.0.len();
    loop {
        match bytes.array()? {
            [code::STOP] => return Ok(ParsedPickle { root: unpickler.pop()?, objects: unpickler.objects }),
            [code] => unpickler.execute(code, bytes)?,
        }
        if unpickler.marks.len() + unpickler.stack.len() > MAX_STACK {
            return Err(invalid(format!("its pickle is nested too deeply: more than {MAX_STACK} values are open")));
        }
        if len_at_start - bytes.0.len() > MAX_PICKLE_BYTES {
            return Err(too_large());
        }
    }
}

pub(super) fn too_large() -> io::Error {
    invalid(format!("its pickle is above the limit of {MAX_PICKLE_BYTES} bytes"))
}

#[derive(Default)]
struct Unpickler<'a> {
    objects: Objects<'a>,
    stack: Vec<ObjectId>,
    /// The height of the stack at each `MARK` that is still open.
    marks: Vec<usize>,
    /// The objects that the pickle has labelled, so that it can refer to them again.
    memo: HashMap<u32, ObjectId>,
}

impl<'a> Unpickler<'a> {
    fn execute(&mut self, code: u8, bytes: &mut SliceScanner<'a>) -> io::Result<()> {
        use code::*;
        match code {
            PROTO | FRAME => {
                bytes.take(if code == PROTO { 1 } else { 8 })?;
            }
            MARK => self.marks.push(self.stack.len()),
            // `BUILD` gives an object its attributes, and none of those are read.
            POP | BUILD => {
                self.pop()?;
            }
            POP_MARK => {
                self.pop_to_mark()?;
            }
            APPEND | APPENDS | ADDITEMS | SETITEM | SETITEMS => {
                let items = match code {
                    APPEND => self.pop_last(1)?,
                    SETITEM => self.pop_last(2)?,
                    _ => self.pop_to_mark()?,
                };
                let are_pairs = matches!(code, SETITEM | SETITEMS);
                self.objects.extend(self.top()?, &items, are_pairs)?;
            }
            BINPUT => self.remember(bytes.number(1)?)?,
            LONG_BINPUT => self.remember(bytes.number(4)?)?,
            MEMOIZE => self.remember(self.memo.len())?,
            _ => {
                let object = self.produce(code, bytes)?;
                self.stack.push(object);
            }
        }
        Ok(())
    }

    /// Runs an instruction that puts an object on the stack.
    fn produce(&mut self, code: u8, bytes: &mut SliceScanner<'a>) -> io::Result<ObjectId> {
        use code::*;
        let text = |bytes: &'a [u8]| str::from_utf8(bytes).map_or(Object::Ignored, Object::Text);
        let ignored = |_: &[u8]| Object::Ignored;
        let object = match code {
            NONE => Object::Ignored,
            NEWTRUE | NEWFALSE => Object::Bool(code == NEWTRUE),
            BINFLOAT => Object::Float(f64::from_be_bytes(bytes.array()?)),
            BININT => Object::Int(i32::from_le_bytes(bytes.array()?).into()),
            BININT1 => Object::Int(bytes.number(1)? as i64),
            BININT2 => Object::Int(bytes.number(2)? as i64),
            LONG1 => long(bytes.length_prefixed(1)?),
            LONG4 => long(bytes.length_prefixed(4)?),
            SHORT_BINUNICODE | SHORT_BINSTRING => text(bytes.length_prefixed(1)?),
            BINUNICODE | BINSTRING => text(bytes.length_prefixed(4)?),
            BINUNICODE8 => text(bytes.length_prefixed(8)?),
            SHORT_BINBYTES => ignored(bytes.length_prefixed(1)?),
            BINBYTES => ignored(bytes.length_prefixed(4)?),
            BINBYTES8 | BYTEARRAY8 => ignored(bytes.length_prefixed(8)?),
            EMPTY_TUPLE | EMPTY_LIST | EMPTY_SET => Object::Sequence(Vec::new()),
            TUPLE1 | TUPLE2 | TUPLE3 => Object::Sequence(self.pop_last(usize::from(code - TUPLE1) + 1)?),
            TUPLE | FROZENSET => Object::Sequence(self.pop_to_mark()?),
            EMPTY_DICT => Object::Dict(Vec::new()),
            GLOBAL => Object::named(line(bytes)?, line(bytes)?),
            STACK_GLOBAL => {
                let (name, module) = (self.pop()?, self.pop()?);
                Object::named(self.objects.text(module)?, self.objects.text(name)?)
            }
            OBJ => {
                let call = self.pop_to_mark()?;
                let (&class, arguments) = call.split_first().ok_or_else(missing_operands)?;
                let arguments = self.objects.add(Object::Sequence(arguments.into()))?;
                return self.objects.call(class, arguments);
            }
            REDUCE | NEWOBJ | NEWOBJ_EX => {
                if code == NEWOBJ_EX {
                    let _keywords = self.pop()?;
                }
                let (arguments, constructor) = (self.pop()?, self.pop()?);
                return self.objects.call(constructor, arguments);
            }
            BINPERSID => return self.pop().and_then(|reference| self.objects.persistent(reference)),
            BINGET | LONG_BINGET => {
                let key = bytes.number(if code == BINGET { 1 } else { 4 })? as u32;
                return self.memo.get(&key).copied().ok_or_else(|| damaged("it refers to an unknown object"));
            }
            _ => return Err(invalid(format!("its pickle has the instruction {code:#04x}, which weights do not need"))),
        };
        self.objects.add(object)
    }

    fn top(&self) -> io::Result<ObjectId> {
        self.stack.last().copied().ok_or_else(missing_operands)
    }

    fn pop(&mut self) -> io::Result<ObjectId> {
        self.stack.pop().ok_or_else(missing_operands)
    }

    fn pop_last(&mut self, count: usize) -> io::Result<Vec<ObjectId>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(missing_operands)?))
    }

    fn pop_to_mark(&mut self) -> io::Result<Vec<ObjectId>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or_else(missing_operands)?)
    }

    /// Python remembers each object once, so the objects' limit bounds the memo too.
    fn remember(&mut self, key: usize) -> io::Result<()> {
        self.memo.insert(key as u32, self.top()?);
        if self.memo.len() > self.objects.len() + 256 {
            Err(damaged("it has more labels than objects"))
        } else {
            Ok(())
        }
    }
}

fn missing_operands() -> io::Error {
    damaged("an instruction lacks its operands")
}

/// A little-endian integer in two's complement. One that is wider than 64 bits is no size, so nobody needs it.
fn long(digits: &[u8]) -> Object<'static> {
    if digits.len() > 8 {
        return Object::Ignored;
    }
    let is_negative = matches!(digits, [.., 0x80..=0xff]);
    let mut bytes = [if is_negative { 0xff } else { 0 }; 8];
    bytes[..digits.len()].copy_from_slice(digits);
    Object::Int(i64::from_le_bytes(bytes))
}

/// A name, which ends at a line feed.
fn line<'a>(bytes: &mut SliceScanner<'a>) -> io::Result<&'a str> {
    let searched = &bytes.0[..bytes.0.len().min(1024)];
    let len = searched.iter().position(|&byte| byte == b'\n').ok_or_else(|| damaged("a name has no end"))?;
    str::from_utf8(&bytes.take(len + 1)?[..len]).map_err(|_| damaged("a name is not UTF-8"))
}
