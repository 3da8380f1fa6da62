//! Pickles, read as data.
//!
//! Nothing is imported or called: a call is recorded as an [`Object::Call`] for the reader to match
//! on. Objects refer to each other by index, so they may be shared or cyclic, and whoever walks
//! them must bound the walk.

use std::collections::HashMap;

use poptile_graph::{Error, Result, Scalar, invalid};

/// The objects of one pickle.
pub(crate) struct Pickle {
    objects: Vec<Object>,
    root: Id,
}

type Id = usize;

pub(crate) enum Object {
    None,
    Number(Scalar),
    String(String),
    /// Bytes, or an integer of more than 64 bits.
    Opaque,
    /// A tuple or a list.
    Sequence(Vec<Id>),
    /// Keys and values, alternating.
    Dict(Vec<Id>),
    /// `module.name`
    Global(String),
    /// A call of a function or a class, with the state that was then set on its result.
    Call {
        callee: Id,
        arguments: Id,
        state: Option<Id>,
    },
    /// A reference to data outside the pickle: for PyTorch, a storage.
    Persistent(Id),
}

/// An object within its pickle.
#[derive(Clone, Copy)]
pub(crate) struct Pickled<'a> {
    pickle: &'a Pickle,
    id: Id,
}

impl Pickle {
    pub fn parse(bytes: &[u8]) -> Result<Pickle> {
        let mut machine = Machine { rest: bytes, ..Machine::default() };
        loop {
            match machine.take(1)?[0] {
                b'.' => return Ok(Pickle { root: machine.pop()?, objects: machine.objects }),
                opcode => machine.step(opcode)?,
            }
        }
    }

    pub fn root(&self) -> Pickled<'_> {
        Pickled { pickle: self, id: self.root }
    }
}

impl<'a> Pickled<'a> {
    /// The same for every reference to one object.
    pub fn id(self) -> usize {
        self.id
    }

    pub fn object(self) -> &'a Object {
        &self.pickle.objects[self.id]
    }

    pub fn string(self) -> Option<&'a str> {
        if let Object::String(text) = self.object() { Some(text) } else { None }
    }

    pub fn global(self) -> Option<&'a str> {
        if let Object::Global(name) = self.object() { Some(name) } else { None }
    }

    pub fn size(self) -> Option<usize> {
        let Object::Number(Scalar::Int(value)) = self.object() else { return None };
        usize::try_from(*value).ok()
    }

    pub fn items(self) -> Option<Vec<Pickled<'a>>> {
        let Object::Sequence(items) = self.object() else { return None };
        Some(items.iter().map(|&id| self.at(id)).collect())
    }

    pub fn item(self, index: usize) -> Option<Pickled<'a>> {
        let Object::Sequence(items) = self.object() else { return None };
        items.get(index).map(|&id| self.at(id))
    }

    pub fn entries(self) -> Option<Vec<(Pickled<'a>, Pickled<'a>)>> {
        let Object::Dict(items) = self.object() else { return None };
        Some(items.chunks_exact(2).map(|pair| (self.at(pair[0]), self.at(pair[1]))).collect())
    }

    /// The name of what is called, and the tuple of arguments.
    pub fn call(self) -> Option<(&'a str, Pickled<'a>)> {
        let Object::Call { callee, arguments, .. } = self.object() else { return None };
        Some((self.at(*callee).global()?, self.at(*arguments)))
    }

    pub fn state(self) -> Option<Pickled<'a>> {
        let Object::Call { state, .. } = self.object() else { return None };
        state.map(|id| self.at(id))
    }

    pub fn persistent(self) -> Option<Pickled<'a>> {
        if let Object::Persistent(id) = self.object() { Some(self.at(*id)) } else { None }
    }

    fn at(self, id: Id) -> Pickled<'a> {
        Pickled { id, ..self }
    }
}

/// The stack machine of pickle protocols 2 to 4.
#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Machine<'a> {
    fn step(&mut self, opcode: u8) -> Result<()> {
        let object = match opcode {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Number(Scalar::Bool(opcode == 0x88)),
            b'K' => Object::Number(Scalar::Int(self.unsigned(1)? as i64)),
            b'M' => Object::Number(Scalar::Int(self.unsigned(2)? as i64)),
            b'J' => signed(self.take(4)?),
            0x8a => signed(self.counted(1)?),
            b'G' => {
                let bits = self.take(8)?.iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                Object::Number(Scalar::Float(f64::from_bits(bits)))
            }
            b'X' => Object::String(String::from_utf8_lossy(self.counted(4)?).into()),
            0x8c => Object::String(String::from_utf8_lossy(self.counted(1)?).into()),
            b'B' => self.counted(4).map(|_| Object::Opaque)?,
            b'C' => self.counted(1).map(|_| Object::Opaque)?,
            b')' | b']' => Object::Sequence(Vec::new()),
            b'}' => Object::Dict(Vec::new()),
            b't' => Object::Sequence(self.pop_to_mark()?),
            0x85..=0x87 => Object::Sequence(self.pop_many(usize::from(opcode - 0x84))?),
            b'c' => Object::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => {
                let (name, module) = (self.pop()?, self.pop()?);
                match (&self.objects[module], &self.objects[name]) {
                    (Object::String(module), Object::String(name)) => {
                        Object::Global(format!("{module}.{name}"))
                    }
                    _ => return Err(malformed()),
                }
            }
            b'Q' => Object::Persistent(self.pop()?),
            b'R' | 0x81 => return self.call(),
            _ => return self.edit(opcode),
        };
        self.push(object);
        Ok(())
    }

    /// The opcodes that make no object.
    fn edit(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => drop(self.take(1)?),
            0x95 => drop(self.take(8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'q' | b'r' | 0x94 => {
                let slot = match opcode {
                    b'q' => self.unsigned(1)?,
                    b'r' => self.unsigned(4)?,
                    _ => self.memo.len(),
                };
                self.memo.insert(slot, *self.stack.last().ok_or_else(malformed)?);
            }
            b'h' | b'j' => {
                let slot = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&slot).ok_or_else(malformed)?);
            }
            b'a' | b's' | b'e' | b'u' => {
                let more = match opcode {
                    b'a' => self.pop_many(1)?,
                    b's' => self.pop_many(2)?,
                    _ => self.pop_to_mark()?,
                };
                match (self.top()?, opcode) {
                    (Object::Sequence(items), b'a' | b'e') => items.extend(more),
                    (Object::Dict(items), b's' | b'u') if more.len() % 2 == 0 => items.extend(more),
                    // A subclass of list or dict, which no reader looks into.
                    (Object::Call { .. }, _) => {}
                    _ => return Err(malformed()),
                }
            }
            b'b' => {
                let new = self.pop()?;
                if let Object::Call { state, .. } = self.top()? {
                    *state = Some(new);
                }
            }
            _ => return Err(invalid!("the pickle has the unknown opcode {opcode:#04x}")),
        }
        Ok(())
    }

    /// Records a call. Those that only make or tag a container give the container.
    fn call(&mut self) -> Result<()> {
        let (arguments, callee) = (self.pop()?, self.pop()?);
        match (&self.objects[callee], &self.objects[arguments]) {
            (Object::Global(name), Object::Sequence(items))
                if name == "collections.OrderedDict" && items.is_empty() =>
            {
                self.push(Object::Dict(Vec::new()));
            }
            (Object::Global(name), Object::Sequence(items))
                if name.starts_with("torch.jit._pickle.") && !items.is_empty() =>
            {
                self.stack.push(items[0]);
            }
            _ => self.push(Object::Call { callee, arguments, state: None }),
        }
        Ok(())
    }

    fn push(&mut self, object: Object) {
        self.stack.push(self.objects.len());
        self.objects.push(object);
    }

    fn top(&mut self) -> Result<&mut Object> {
        Ok(&mut self.objects[*self.stack.last().ok_or_else(malformed)?])
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(malformed)?))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let mark = self.marks.pop().filter(|&mark| mark <= self.stack.len());
        Ok(self.stack.split_off(mark.ok_or_else(malformed)?))
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..count).ok_or_else(|| invalid!("the pickle is truncated"))
    }

    fn unsigned(&mut self, width: usize) -> Result<usize> {
        Ok(self.take(width)?.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    /// Bytes that follow their count, which is `width` bytes wide.
    fn counted(&mut self, width: usize) -> Result<&'a [u8]> {
        let count = self.unsigned(width)?;
        self.take(count)
    }

    fn line(&mut self) -> Result<String> {
        let length = self.rest.iter().position(|&byte| byte == b'\n').unwrap_or(self.rest.len());
        Ok(String::from_utf8_lossy(&self.take(length + 1)?[..length]).into())
    }
}

/// A little-endian integer in two's complement.
fn signed(bytes: &[u8]) -> Object {
    if bytes.len() > 8 {
        return Object::Opaque;
    }
    let sign = bytes.last().map_or(0, |&byte| i64::from(byte as i8 >> 7));
    let value = bytes.iter().rev().fold(sign, |value, &byte| value << 8 | i64::from(byte));
    Object::Number(Scalar::Int(value))
}

fn malformed() -> Error {
    invalid!("the pickle is malformed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_keep_their_sign() {
        // pickle.dumps((-2, 300, -2**40), protocol=2)
        let bytes = b"\x80\x02J\xfe\xff\xff\xffM,\x01\x8a\x06\x00\x00\x00\x00\x00\xff\x87q\x00.";
        let pickle = Pickle::parse(bytes).unwrap();
        for (item, expected) in pickle.root().items().unwrap().iter().zip([-2, 300, -(1 << 40)]) {
            assert!(matches!(item.object(), Object::Number(Scalar::Int(v)) if *v == expected));
        }
    }

    #[test]
    fn a_call_is_recorded_and_not_made() {
        let pickle = Pickle::parse(b"\x80\x02cbuiltins\nprint\nX\x02\x00\x00\x00hi\x85R.").unwrap();
        let (callee, arguments) = pickle.root().call().unwrap();
        assert_eq!((callee, arguments.item(0).unwrap().string()), ("builtins.print", Some("hi")));
    }
}
