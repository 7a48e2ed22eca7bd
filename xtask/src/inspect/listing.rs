//! Reads a kernel's PTX or SASS as a list of instructions, and finds its main loop.

use std::collections::{BTreeSet, HashMap};

/// One instruction.
pub struct Instruction {
    /// The opcode with its qualifiers, as in `ld.shared.v4.b32` or `LDS.128`.
    pub opcode: String,
    is_conditional: bool,
    operands: String,
}

/// A kernel's instructions, and where each can lead.
pub struct Listing {
    pub instructions: Vec<Instruction>,
    successors: Vec<Vec<usize>>,
    predecessors: Vec<Vec<usize>>,
}

/// The instructions of a kernel's main loop.
#[derive(Default)]
pub struct MainLoop<'a> {
    pub every_trip: Vec<&'a Instruction>,
    /// Those that a branch can skip, such as a mask or a slow path.
    pub some_trips: Vec<&'a Instruction>,
}

/// A header, a latch that leads back to it, and all that reaches the latch without passing it.
struct Loop {
    header: usize,
    latch: usize,
    body: BTreeSet<usize>,
}

impl Instruction {
    /// The opcode without qualifiers.
    pub fn root(&self) -> &str {
        self.opcode.split('.').next().unwrap_or_default()
    }

    fn parse(statement: &str) -> Self {
        let is_guarded = statement.starts_with('@');
        let mut words = statement.split_whitespace().skip(usize::from(is_guarded));
        let opcode = words.next().unwrap_or_default().to_owned();
        let operands: String = words.collect();
        // A branch in SASS can also take its condition as an operand.
        Self { opcode, is_conditional: is_guarded || operands.contains(','), operands }
    }

    fn branch_target(&self) -> Option<&str> {
        let label = self.operands.rsplit(',').next()?.trim_matches(['`', '(', ')']);
        matches!(self.root(), "bra" | "BRA").then_some(label)
    }

    fn falls_through(&self) -> bool {
        self.is_conditional
            || !matches!(self.root(), "bra" | "ret" | "exit" | "trap" | "BRA" | "EXIT" | "RET")
    }

    fn is_exponential(&self) -> bool {
        self.root() == "ex2" || self.opcode.starts_with("MUFU.EX2")
    }

    fn is_block_barrier(&self) -> bool {
        matches!(self.root(), "bar" | "barrier" | "mbarrier" | "BAR" | "SYNCS")
            && !self.opcode.starts_with("bar.warp")
    }
}

impl Listing {
    /// Reads text that holds one kernel.
    pub fn parse(text: &str) -> Self {
        let mut instructions = Vec::new();
        let mut labels: HashMap<&str, Vec<usize>> = HashMap::new();
        let code = code_of(text);
        for mut statement in code.split(';') {
            while let Some((label, rest)) = leading_label(statement) {
                labels.entry(label).or_default().push(instructions.len());
                statement = rest;
            }
            let statement = statement.trim_start_matches(is_filler);
            if !statement.is_empty() && !statement.starts_with('.') {
                instructions.push(Instruction::parse(statement));
            }
        }
        let successors_of = |(at, instruction): (usize, &Instruction)| {
            // Inline assembly repeats a label in scopes of its own; the nearest one is meant.
            let places = instruction.branch_target().and_then(|label| labels.get(label));
            let target =
                places.into_iter().flatten().copied().min_by_key(|place| place.abs_diff(at));
            let next = instruction.falls_through().then_some(at + 1);
            next.into_iter().chain(target).filter(|&next| next < instructions.len()).collect()
        };
        let successors: Vec<Vec<_>> = instructions.iter().enumerate().map(successors_of).collect();
        let mut predecessors = vec![Vec::new(); instructions.len()];
        for (at, successors) in successors.iter().enumerate() {
            successors.iter().for_each(|&next| predecessors[next].push(at));
        }
        Self { instructions, successors, predecessors }
    }

    /// The loop over blocks of keys: the shortest that takes exponentials and meets other warps at
    /// a barrier. A kernel with no such loop has the shortest with exponentials, or its longest.
    pub fn main_loop(&self) -> MainLoop<'_> {
        let mut loops = self.loops();
        loops.sort_by_key(|candidate| candidate.body.len());
        let has = |candidate: &Loop, test: fn(&Instruction) -> bool| {
            candidate.body.iter().any(|&at| test(&self.instructions[at]))
        };
        let softmax_loops = || loops.iter().filter(|found| has(found, Instruction::is_exponential));
        let found = softmax_loops().find(|found| has(found, Instruction::is_block_barrier));
        let Some(found) = found.or(softmax_loops().next()).or(loops.last()) else {
            return MainLoop::default();
        };
        let mut main_loop = MainLoop::default();
        let mut is_skippable = false;
        for &at in &found.body {
            // The answer changes only where ways part or join.
            if at == 0 || self.predecessors[at] != [at - 1] || self.successors[at - 1] != [at] {
                is_skippable = self.can_avoid(found, at);
            }
            let part =
                if is_skippable { &mut main_loop.some_trips } else { &mut main_loop.every_trip };
            part.push(&self.instructions[at]);
        }
        main_loop
    }

    /// Whether some way round `around` does without the instruction at `avoided`.
    fn can_avoid(&self, around: &Loop, avoided: usize) -> bool {
        let mut is_open = vec![false; self.instructions.len()];
        around.body.iter().for_each(|&at| is_open[at] = at != avoided);
        let mut pending = vec![around.header];
        while let Some(at) = pending.pop() {
            if std::mem::take(&mut is_open[at]) {
                if at == around.latch {
                    return true;
                }
                pending.extend(&self.successors[at]);
            }
        }
        false
    }

    fn loops(&self) -> Vec<Loop> {
        let gather = |(latch, header)| {
            let mut pending = vec![latch];
            let mut body = BTreeSet::from([header]);
            while let Some(at) = pending.pop() {
                if body.insert(at) {
                    pending.extend(&self.predecessors[at]);
                }
            }
            Loop { header, latch, body }
        };
        self.back_edges().into_iter().map(gather).collect()
    }

    /// The latch and the header of each loop, by a depth-first search.
    fn back_edges(&self) -> Vec<(usize, usize)> {
        #[derive(Clone, Copy)]
        enum Visit {
            Unseen,
            OnPath,
            Done,
        }
        let mut visits = vec![Visit::Unseen; self.instructions.len()];
        let mut back_edges = Vec::new();
        let mut path = Vec::from_iter(self.successors.first().map(|first| (0, first.iter())));
        while let Some((at, successors)) = path.last_mut() {
            visits[*at] = Visit::OnPath;
            match successors.next().map(|&next| (next, visits[next])) {
                Some((next, Visit::Unseen)) => path.push((next, self.successors[next].iter())),
                Some((next, Visit::OnPath)) => back_edges.push((*at, next)),
                Some((_, Visit::Done)) => {}
                None => {
                    visits[*at] = Visit::Done;
                    path.pop();
                }
            }
        }
        back_edges
    }
}

/// The lines that hold statements and labels, without comments.
fn code_of(text: &str) -> String {
    let body = text.split_once("\n{\n").map_or(text, |(_, body)| body);
    let mut code = String::new();
    for line in body.lines() {
        let mut pieces = line.split("//").next().unwrap_or_default().split("/*");
        let before = pieces.next();
        let after = pieces.filter_map(|piece| Some(piece.split_once("*/")?.1));
        let line: String = before.into_iter().chain(after).collect();
        let is_sass_directive = line.trim_start().starts_with('.') && !line.contains([';', ':']);
        if !is_sass_directive {
            code.extend([&line, "\n"]);
        }
    }
    code
}

fn leading_label(statement: &str) -> Option<(&str, &str)> {
    let (label, rest) = statement.trim_start_matches(is_filler).split_once(':')?;
    (!label.contains(char::is_whitespace) && !rest.starts_with(':')).then_some((label, rest))
}

fn is_filler(character: char) -> bool {
    character.is_whitespace() || matches!(character, '{' | '}')
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The opcodes of every trip, and of some.
    fn main_loop(text: &str) -> [String; 2] {
        let listing = Listing::parse(text);
        let MainLoop { every_trip, some_trips } = listing.main_loop();
        [every_trip, some_trips]
            .map(|part| part.iter().map(|i| i.root()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn the_main_loop_is_neither_the_tile_loop_nor_a_loop_inside_it() {
        let ptx = "\
.visible .entry k(\n\t.param .b32 k_param_0\n)\n.maxntid 128, 1, 1\n{\n\t.reg .b32 %r<9>;
$TILE:
    { .reg .pred p; again: mbarrier.try_wait.shared::cta.b64 p, [%r1]; @!p bra again; }
$KEYS:
    .pragma \"nounroll\";
    { .reg .pred p; again: mbarrier.try_wait.shared::cta.b64 p, [%r2]; @!p bra again; }
$ROW: // one row
    ex2.approx.f32 %r3, %r3;
    @%p1 bra $ROW;
    @%p4 bra $UNMASKED;
    setp.lt.s32 %p5, %r7, %r8;
    selp.f32 %r3, %r3, 0fFF800000, %p5;
$UNMASKED:
    ld.shared.v2.b32 {%r4, %r5}, [%r6];
    @%p2 bra $KEYS;
    st.global.b32 [%rd1], %r3;
    @%p3 bra $TILE;
    ret;\n}\n";
        assert_eq!(main_loop(ptx), ["mbarrier bra ex2 bra bra ld bra", "setp selp"]);
    }

    #[test]
    fn a_wait_that_ptxas_moved_out_of_line_is_part_of_its_loop() {
        let sass = "\
\t.target\tsm_90a\n\t.align\t128\nk:\n.text.k:
        /*0000*/                   LDC R1, c[0x0][0x28] ;
.L_x_0:
        /*0010*/              @!P2 BRA `(.L_x_2) ;
.L_x_1:
        /*0020*/                   MUFU.EX2 R2, R2 ;
        /*0030*/                   BRA.U !UP0, `(.L_x_0) ;
        /*0040*/                   EXIT ;
.L_x_2:
        /*0050*/                   SYNCS.PHASECHK.TRANS64.TRYWAIT P2, [R3+URZ], R4 ;
        /*0060*/              @!P2 BRA `(.L_x_2) ;
        /*0070*/                   BRA `(.L_x_1) ;
.L_x_3:
        /*0080*/                   BRA `(.L_x_3);
";
        assert_eq!(main_loop(sass), ["BRA MUFU BRA", "SYNCS BRA BRA"]);
    }

    #[test]
    fn straight_code_has_no_main_loop() {
        assert_eq!(main_loop("ex2.approx.f32 %r3, %r3; ret;"), ["", ""]);
        assert_eq!(main_loop(""), ["", ""]);
    }
}
