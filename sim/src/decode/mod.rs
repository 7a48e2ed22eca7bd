//! Turns a parsed entry into a program: one closure for each statement, with every name resolved.

mod decoder;
mod order;
mod symbols;
mod types;

pub use decoder::{Address, Decoder};
pub use symbols::{Layout, Preset, Special};
pub use types::Type;

use crate::fault::Checked;
use crate::machine::{Flow, Predicate, Register, Slot, Step};
use crate::parse::{Bounds, Entry};
use crate::{InstructionClass, ParseError};
use symbols::Symbols;

pub struct Program {
    pub name: String,
    pub instructions: Vec<Instruction>,
    /// Of the paths of a divergent warp, the one at the instruction of lowest rank runs first.
    pub ranks: Vec<u32>,
    /// The name of the register in each slot.
    pub slot_names: Vec<String>,
    pub presets: Vec<(Slot, Preset)>,
    pub layout: Layout,
    pub bounds: Bounds,
}

pub struct Instruction {
    pub action: Action,
    pub guard: Option<Predicate>,
    pub convergence: Convergence,
    pub class: InstructionClass,
    /// The registers that must not belong to a `wgmma` in flight.
    pub reads: Vec<Slot>,
    pub writes: Vec<Slot>,
    pub line: u32,
    pub mnemonic: String,
}

/// What an instruction does to a warp and its block.
pub type Action = Box<dyn Fn(&mut Step) -> Checked<Flow> + Send + Sync>;

/// The result of decoding; an error says what is wrong with the statement.
pub type Decoded<T = Action> = Result<T, String>;

/// The lanes that must reach an instruction together.
#[derive(Clone, Copy)]
pub enum Convergence {
    Any,
    /// Those in a member mask that have not exited.
    Members(Register),
    /// All that have not exited.
    Live,
    /// All 32.
    Whole,
}

impl Program {
    pub fn decode(name: &str, entry: &Entry) -> Result<Self, ParseError> {
        let mut symbols = Symbols::new(entry);
        let (mut instructions, mut successors) = (Vec::new(), Vec::new());
        for (index, statement) in entry.statements.iter().enumerate() {
            let decoded = Decoder::new(&mut symbols, statement, index).decode();
            let (instruction, next) = decoded.map_err(|reason| ParseError {
                line: statement.line,
                message: format!("cannot run `{}`: {reason}", statement.mnemonic),
            })?;
            instructions.push(instruction);
            successors.push(next);
        }
        let Symbols { slot_names, presets, layout, .. } = symbols;
        let (name, ranks) = (name.to_owned(), order::ranks(successors));
        Ok(Self { name, instructions, ranks, slot_names, presets, layout, bounds: entry.bounds })
    }
}
