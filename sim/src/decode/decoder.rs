//! Hands an instruction its modifiers and operands. Whatever it leaves is an error.

use super::symbols::Symbols;
use super::{Convergence, Decoded, Instruction, Type};
use crate::instructions;
use crate::machine::{Predicate, Register, Slot};
use crate::parse::{Operand, Statement};

/// `[base+offset]`
#[derive(Clone, Copy)]
pub struct Address {
    pub base: Register,
    pub offset: u64,
}

pub struct Decoder<'s, 'a> {
    /// The mnemonic up to its first dot.
    pub opcode: &'a str,
    pub convergence: Convergence,
    symbols: &'s mut Symbols<'a>,
    statement: &'a Statement<'a>,
    modifiers: Vec<&'a str>,
    operands: &'a [Operand<'a>],
    reads: Vec<Slot>,
    writes: Vec<Slot>,
    /// The instructions that may follow.
    successors: Vec<usize>,
}

impl<'s, 'a> Decoder<'s, 'a> {
    pub(super) fn new(
        symbols: &'s mut Symbols<'a>,
        statement: &'a Statement<'a>,
        index: usize,
    ) -> Self {
        let mut parts = statement.mnemonic.split('.');
        Self {
            opcode: parts.next().unwrap_or_default(),
            convergence: Convergence::Any,
            symbols,
            statement,
            modifiers: parts.collect(),
            operands: &statement.operands,
            reads: Vec::new(),
            writes: Vec::new(),
            successors: vec![index + 1],
        }
    }

    /// The instruction, and those that may follow it.
    pub(super) fn decode(mut self) -> Decoded<(Instruction, Vec<usize>)> {
        let Statement { line, guard, mnemonic, .. } = self.statement;
        let guard = guard.as_ref().map(|guard| self.predicate_from(guard)).transpose()?;
        let (class, decode) = instructions::look_up(&self).ok_or("unknown instruction")?;
        let action = decode(&mut self)?;
        if let Some(modifier) = self.modifiers.first() {
            return Err(format!("unknown modifier `.{modifier}`"));
        }
        if self.has_operand() {
            return Err("too many operands".into());
        }
        let Self { convergence, reads, writes, successors, .. } = self;
        let (line, mnemonic) = (*line, mnemonic.to_string());
        Ok((
            Instruction { action, guard, convergence, class, reads, writes, line, mnemonic },
            successors,
        ))
    }
}

/// Modifiers.
impl Decoder<'_, '_> {
    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers.contains(&modifier)
    }

    pub fn has_float_type(&self) -> bool {
        self.modifiers.iter().any(|modifier| Type::parse(modifier).is_some_and(Type::is_float))
    }

    /// Takes the first modifier that `parse` understands.
    pub fn modifier<T>(&mut self, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let (at, value) =
            self.modifiers.iter().enumerate().find_map(|(at, it)| Some((at, parse(it)?)))?;
        self.modifiers.remove(at);
        Some(value)
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    pub fn one_of<'n>(&mut self, names: &[&'n str]) -> Option<&'n str> {
        self.modifier(|modifier| names.iter().copied().find(|&name| name == modifier))
    }

    pub fn require<'n>(&mut self, names: &[&'n str]) -> Decoded<&'n str> {
        self.one_of(names).ok_or_else(|| format!("only .{} is known", names.join(" or .")))
    }

    /// Takes modifiers that change nothing in a simulation.
    pub fn ignore(&mut self, names: &[&str]) {
        self.modifiers.retain(|modifier| !names.contains(modifier));
    }

    pub fn ty(&mut self) -> Decoded<Type> {
        self.modifier(Type::parse).ok_or_else(|| "unknown type".into())
    }
}

/// Operands, taken from left to right.
impl<'a> Decoder<'_, 'a> {
    pub fn has_operand(&self) -> bool {
        !self.operands.is_empty()
    }

    pub fn operands_left(&self) -> usize {
        self.operands.len()
    }

    pub fn is_predicate(&self) -> bool {
        match self.operands.first() {
            Some(Operand::Name(name)) => {
                matches!(self.symbols.declaration(self.statement.scope, name), Some((_, 1)))
            }
            other => matches!(other, Some(Operand::Negated(_))),
        }
    }

    /// Whether the operand `ahead` places after the next is in braces.
    pub fn is_vector(&self, ahead: usize) -> bool {
        matches!(self.operands.get(ahead), Some(Operand::Vector(_)))
    }

    pub fn source(&mut self) -> Decoded<Register> {
        let operand = self.operand()?;
        self.source_from(operand)
    }

    pub fn optional_source(&mut self) -> Decoded<Option<Register>> {
        self.has_operand().then(|| self.source()).transpose()
    }

    pub fn sources<const N: usize>(&mut self) -> Decoded<[Register; N]> {
        let mut sources = [Register::DISCARD; N];
        for source in &mut sources {
            *source = self.source()?;
        }
        Ok(sources)
    }

    pub fn destination(&mut self) -> Decoded<Register> {
        let operand = self.operand()?;
        self.destination_from(operand)
    }

    /// `d|p`, or `d` alone.
    pub fn destination_pair(&mut self) -> Decoded<[Register; 2]> {
        Ok(match self.operand()? {
            Operand::Pair(first, second) => [self.written(first)?, self.written(second)?],
            single => [self.destination_from(single)?, Register::DISCARD],
        })
    }

    /// The length of the next operand: 1 unless it is a vector.
    pub fn vector_length(&self) -> usize {
        self.operands.first().map_or(0, |operand| elements(operand).len())
    }

    pub fn source_vector(&mut self, length: usize) -> Decoded<Vec<Register>> {
        self.vector(length)?.iter().map(|element| self.source_from(element)).collect()
    }

    pub fn destination_vector(&mut self, length: usize) -> Decoded<Vec<Register>> {
        self.vector(length)?.iter().map(|element| self.destination_from(element)).collect()
    }

    pub fn predicate(&mut self) -> Decoded<Predicate> {
        let operand = self.operand()?;
        self.predicate_from(operand)
    }

    pub fn immediate(&mut self) -> Decoded<i64> {
        match self.operand()? {
            Operand::Number(value) => Ok(*value as i64),
            _ => Err("expected a number".into()),
        }
    }

    pub fn address(&mut self) -> Decoded<Address> {
        Ok(self.tensor_address(0)?.0)
    }

    /// `[address, {coordinates}]`
    pub fn tensor_address(&mut self, rank: usize) -> Decoded<(Address, Vec<Register>)> {
        match self.operand()? {
            Operand::Address { base, offset, coordinates } if coordinates.len() == rank => {
                let address = Address { base: self.source_from(base)?, offset: *offset };
                let coordinates = coordinates.iter().map(|it| self.source_from(it));
                Ok((address, coordinates.collect::<Decoded<_>>()?))
            }
            _ => Err(format!("expected an address with {rank} coordinates")),
        }
    }

    /// Keeps the registers taken so far out of the check against `wgmma`s in flight.
    pub fn skip_in_flight_check(&mut self) {
        self.reads.clear();
        self.writes.clear();
    }

    fn operand(&mut self) -> Decoded<&'a Operand<'a>> {
        self.operands.split_off_first().ok_or_else(|| "too few operands".into())
    }

    fn name(&mut self) -> Decoded<&'a str> {
        match self.operand()? {
            Operand::Name(name) => Ok(name),
            _ => Err("expected a name".into()),
        }
    }

    fn vector(&mut self, length: usize) -> Decoded<&'a [Operand<'a>]> {
        let elements = elements(self.operand()?);
        if elements.len() != length {
            return Err(format!("expected {length} registers, found {}", elements.len()));
        }
        Ok(elements)
    }

    fn source_from(&mut self, operand: &Operand<'a>) -> Decoded<Register> {
        let register = match *operand {
            Operand::Name(name) => self.symbols.source(self.statement.scope, name)?,
            Operand::Number(value) => return Ok(self.symbols.constant(value)),
            _ => return Err("expected a register or a number".into()),
        };
        self.reads.push(register.low);
        Ok(register)
    }

    fn destination_from(&mut self, operand: &Operand<'a>) -> Decoded<Register> {
        match operand {
            Operand::Name(name) => self.written(name),
            _ => Err("expected a register".into()),
        }
    }

    fn written(&mut self, name: &'a str) -> Decoded<Register> {
        let register = self.symbols.destination(self.statement.scope, name)?;
        self.writes.push(register.low);
        Ok(register)
    }

    fn predicate_from(&mut self, operand: &Operand<'a>) -> Decoded<Predicate> {
        let (register, negated) = match operand {
            Operand::Negated(name) => (self.source_from(&Operand::Name(name))?, true),
            plain => (self.source_from(plain)?, false),
        };
        Ok(Predicate { slot: register.low, negated })
    }
}

/// Control flow.
impl Decoder<'_, '_> {
    /// Says that the lanes which execute this instruction do not go on to the next.
    pub fn leaves(&mut self) {
        if self.statement.guard.is_none() {
            self.successors.remove(0);
        }
    }

    pub fn label(&mut self) -> Decoded<usize> {
        let name = self.name()?;
        let target = self.symbols.label(self.statement.scope, name)?;
        self.successors.push(target);
        Ok(target)
    }

    pub fn branch_table(&mut self) -> Decoded<Vec<usize>> {
        let name = self.name()?;
        let targets = self.symbols.branch_table(self.statement.scope, name)?;
        self.successors.extend(&targets);
        Ok(targets)
    }

    /// The name of a called function that takes nothing and never returns.
    pub fn noreturn_callee(&mut self) -> Decoded<String> {
        let name = self.name().ok().filter(|name| self.symbols.entry.noreturn.contains(name));
        let name = name.ok_or("only functions that never return can be called")?;
        if self.has_operand() {
            self.vector(0)?;
        }
        Ok(name.to_owned())
    }
}

fn elements<'a>(operand: &'a Operand<'a>) -> &'a [Operand<'a>] {
    match operand {
        Operand::Vector(elements) => elements,
        single => std::slice::from_ref(single),
    }
}
