//! The stack machine of Python's pickle format, for its binary protocols (2 to 5).

use std::collections::HashMap;
use std::io;

use super::MAX_PICKLE_BYTES;
use super::objects::{Id, Object, Objects, damaged};
use crate::io::bytes::Bytes;
use crate::io::invalid;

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

/// Reads one pickle off the front of `bytes`, and gives its objects and the outermost of them.
pub(super) fn parse<'a>(bytes: &mut Bytes<'a>) -> io::Result<(Objects<'a>, Id)> {
    let (mut machine, start) = (Machine::default(), bytes.0.len());
    loop {
        match bytes.array()? {
            [code::STOP] => return machine.pop().map(|top| (machine.objects, top)),
            [code] => machine.step(code, bytes)?,
        }
        if machine.marks.len() + machine.stack.len() > MAX_STACK {
            return Err(invalid(format!("its pickle is nested too deeply: more than {MAX_STACK} values are open")));
        }
        if start - bytes.0.len() > MAX_PICKLE_BYTES {
            return Err(invalid(format!("its pickle is above the limit of {MAX_PICKLE_BYTES} bytes")));
        }
    }
}

#[derive(Default)]
struct Machine<'a> {
    objects: Objects<'a>,
    stack: Vec<Id>,
    /// Heights of the stack.
    marks: Vec<usize>,
    memo: HashMap<u32, Id>,
}

impl<'a> Machine<'a> {
    fn step(&mut self, code: u8, bytes: &mut Bytes<'a>) -> io::Result<()> {
        use code::*;
        match code {
            PROTO => bytes.take(1).map(drop),
            FRAME => bytes.take(8).map(drop),
            MARK => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            // `BUILD` gives an object its attributes, and none of those are read.
            POP | BUILD => self.pop().map(drop),
            POP_MARK => self.since_mark().map(drop),
            APPEND => self.last(1).and_then(|items| self.fill(&items, false)),
            APPENDS | ADDITEMS => self.since_mark().and_then(|items| self.fill(&items, false)),
            SETITEM => self.last(2).and_then(|items| self.fill(&items, true)),
            SETITEMS => self.since_mark().and_then(|items| self.fill(&items, true)),
            BINPUT => self.remember(bytes.number(1)?),
            LONG_BINPUT => self.remember(bytes.number(4)?),
            MEMOIZE => self.remember(self.memo.len()),
            _ => self.produce(code, bytes).map(|id| self.stack.push(id)),
        }
    }

    /// Runs an instruction that puts an object on the stack.
    fn produce(&mut self, code: u8, bytes: &mut Bytes<'a>) -> io::Result<Id> {
        use code::*;
        let text = |bytes: &'a [u8]| str::from_utf8(bytes).map_or(Object::Inert, Object::Text);
        let object = match code {
            NONE => Object::Inert,
            NEWTRUE | NEWFALSE => Object::Bool(code == NEWTRUE),
            BINFLOAT => Object::Float(f64::from_be_bytes(bytes.array()?)),
            BININT => Object::Int(i32::from_le_bytes(bytes.array()?).into()),
            BININT1 => Object::Int(bytes.number(1)? as i64),
            BININT2 => Object::Int(bytes.number(2)? as i64),
            LONG1 => long(bytes.counted(1)?),
            LONG4 => long(bytes.counted(4)?),
            SHORT_BINUNICODE | SHORT_BINSTRING => text(bytes.counted(1)?),
            BINUNICODE | BINSTRING => text(bytes.counted(4)?),
            BINUNICODE8 => text(bytes.counted(8)?),
            SHORT_BINBYTES => bytes.counted(1).map(|_| Object::Inert)?,
            BINBYTES => bytes.counted(4).map(|_| Object::Inert)?,
            BINBYTES8 | BYTEARRAY8 => bytes.counted(8).map(|_| Object::Inert)?,
            EMPTY_TUPLE | EMPTY_LIST | EMPTY_SET => Object::Sequence(Vec::new()),
            TUPLE1 | TUPLE2 | TUPLE3 => Object::Sequence(self.last(usize::from(code - TUPLE1) + 1)?),
            TUPLE | FROZENSET => Object::Sequence(self.since_mark()?),
            EMPTY_DICT => Object::Dict(Vec::new()),
            GLOBAL => Object::named(line(bytes)?, line(bytes)?),
            STACK_GLOBAL => {
                let (name, module) = (self.pop()?, self.pop()?);
                Object::named(self.objects.text(module)?, self.objects.text(name)?)
            }
            OBJ => {
                let call = self.since_mark()?;
                let (&class, arguments) = call.split_first().ok_or_else(missing)?;
                let arguments = self.objects.add(Object::Sequence(arguments.into()))?;
                return self.objects.call(class, arguments);
            }
            REDUCE | NEWOBJ | NEWOBJ_EX => {
                if code == NEWOBJ_EX {
                    let _keywords = self.pop()?;
                }
                let (arguments, maker) = (self.pop()?, self.pop()?);
                return self.objects.call(maker, arguments);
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

    fn top(&self) -> io::Result<Id> {
        self.stack.last().copied().ok_or_else(missing)
    }

    fn pop(&mut self) -> io::Result<Id> {
        self.stack.pop().ok_or_else(missing)
    }

    fn last(&mut self, count: usize) -> io::Result<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(missing)?))
    }

    fn since_mark(&mut self) -> io::Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.last(count.ok_or_else(missing)?)
    }

    fn fill(&mut self, items: &[Id], are_pairs: bool) -> io::Result<()> {
        self.objects.extend(self.top()?, items, are_pairs)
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

fn missing() -> io::Error {
    damaged("an instruction lacks its operands")
}

/// A little-endian integer in two's complement. One that is wider than 64 bits is no size, so nobody needs it.
fn long(digits: &[u8]) -> Object<'static> {
    if digits.len() > 8 {
        return Object::Inert;
    }
    let sign = if digits.last().is_some_and(|&last| last >= 0x80) { -1 } else { 0 };
    Object::Int(digits.iter().rev().fold(sign, |value, &digit| value << 8 | i64::from(digit)))
}

fn line<'a>(bytes: &mut Bytes<'a>) -> io::Result<&'a str> {
    let len = bytes.0.iter().take(1024).position(|&byte| byte == b'\n').ok_or_else(|| damaged("a name has no end"))?;
    str::from_utf8(&bytes.take(len + 1)?[..len]).map_err(|_| damaged("a name is not UTF-8"))
}
