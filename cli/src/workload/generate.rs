//! Seeded inputs for a workload.

use flashcore_reference::{
    Append, Dropout, Problem, Rotary, Row, Sequences, Serving, Tensor, write_cache,
};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::layout::Role;
use super::step::Write;
use super::{Extent, Layout, Rotation, Slopes, Workload, fp8};

/// The values of every input of a call.
#[derive(Clone, Debug)]
pub struct Inputs {
    /// The caches are as they were before the call.
    pub problem: Problem,
    pub serving: Serving,
    pub append: Option<Append>,
    pub write: Option<Write>,
    pub dout: Option<Tensor>,
    /// Indexed as `dout` is, with rows of one value.
    pub dlse: Option<Tensor>,
}

impl Workload {
    /// Q, K and V as asked for; a normal bias and sinks; a mask that keeps five keys in six; shuffled pages.
    pub fn inputs(&self) -> Inputs {
        let random = &mut SmallRng::seed_from_u64(self.seed);
        // Indirection is tested best with an entry and a page that nobody uses.
        let entries = self.batch + usize::from(self.indexed_cache);
        let entry_of = self.indexed_cache.then(|| shuffled(entries, random)[..self.batch].to_vec());
        let (page_table, kv_rows) = match self.page_size {
            Some(page_size) => {
                let per_entry = self.seq_k / page_size;
                let pages = shuffled(entries * per_entry + 1, random);
                let table = pages.chunks(per_entry).take(entries).map(<[i32]>::to_vec).collect();
                (Some(table), [pages.len(), page_size])
            }
            None => (None, self.outer_axes(&self.packed_k, entries, self.seq_k)),
        };
        let [q_entries, q_rows] = self.outer_axes(&self.packed_q, self.batch, self.seq_q);

        let mut normal = |shape| Tensor::normal(shape, self.element, random.random());
        let mut keys_and_values = |[entries, rows]: [usize; 2]| {
            [self.dim, self.dim_v].map(|dim| normal([entries, rows, self.kv_heads, dim]))
        };
        let [k, v] = keys_and_values(kv_rows);
        let append = self.appended.map(|rows| {
            let [k, v] = keys_and_values(self.outer_axes(&self.packed_new, self.batch, rows));
            Append { k, v, rotary: self.rotary.map(|rotation| self.rotary_tables(rotation)) }
        });
        let mut problem = Problem {
            element: self.element,
            q: normal([q_entries, q_rows, self.heads, self.dim]),
            k,
            v,
            queries: Sequences {
                starts: self.packed_q.as_deref().map(starts),
                used: self.used_q.as_deref().map(to_i32),
                ..Default::default()
            },
            keys: Sequences {
                starts: self.packed_k.as_deref().map(starts),
                used: self.used_k.as_deref().map(to_i32),
                left_padding: self.left_padding.as_deref().map(to_i32),
                entry_of,
            },
            page_table,
            scale: self.scale,
            alignment: self.alignment,
            window_left: self.window_left,
            window_right: self.window_right,
            softcap: self.softcap,
            slopes: self.alibi.map(|slopes| self.slopes(slopes)),
            bias: self.bias.map(|extent| normal(self.score_shape(extent))),
            mask: self.mask.map(|extent| match self.pattern {
                Some(pattern) => pattern.mask(self.score_shape(extent), self.seed),
                None => normal(self.score_shape(extent)).map(|x| (x > -1.0).into()),
            }),
            sinks: self
                .sinks
                .then(|| normal([1, 1, 1, self.heads]).map(|x| 3.0 * x).row([0; 3]).into()),
            dropout: None,
        };
        let dout =
            self.backward.then(|| match normal([q_entries, q_rows, self.heads, self.dim_v]) {
                dout if self.dout_layout == Some(Layout::Constant) => dout.map(|_| 1.0),
                dout => dout,
            });
        // This spread gives the two an equal share in a score's gradient.
        let spread = (self.dim_v as f32).sqrt();
        let dlse =
            self.dlse.then(|| normal([q_entries, q_rows, self.heads, 1]).map(|x| spread * x));
        let (serving, write) = (self.serving(&mut normal), self.write(&problem, &mut normal));
        problem.dropout = self.dropout.map(|probability| Dropout {
            probability,
            seed: random.random(),
            offset: random.random(),
        });
        self.values.shape(&mut problem);
        let Problem { q, k, v, .. } = &mut problem;
        for (role, tensor) in [(Role::Q, q), (Role::K, k), (Role::V, v)] {
            if let Some(axis) = self.layout.broadcast_axis(role) {
                *tensor = Tensor::from_fn(tensor.shape(), |mut index| {
                    index[axis] = 0;
                    tensor.at(index)
                });
            }
        }
        let mut inputs = Inputs { problem, serving, append, write, dout, dlse };
        inputs.serving.key_indices = self.key_lists(&inputs.problem, random);
        self.round_to_e4m3(&mut inputs);
        self.share_values(&mut inputs.problem);
        inputs
    }

    fn outer_axes(&self, packed: &Option<Vec<usize>>, entries: usize, rows: usize) -> [usize; 2] {
        let total = |lengths: &Vec<usize>| lengths.iter().sum::<usize>() + self.spare_rows;
        packed.as_ref().map_or([entries, rows], |lengths| [1, total(lengths)])
    }

    pub fn score_shape(&self, extent: Extent) -> [usize; 4] {
        match extent {
            Extent::Full => [self.batch, self.heads, self.seq_q, self.seq_k],
            Extent::Heads => [1, self.heads, self.seq_q, self.seq_k],
            Extent::Shared => [1, 1, self.seq_q, self.seq_k],
            Extent::Keys => [self.batch, 1, 1, self.seq_k],
            Extent::Queries => [1, 1, self.seq_q, 1],
            Extent::Axes(varies) => {
                let full = self.score_shape(Extent::Full);
                std::array::from_fn(|axis| if varies[axis] { full[axis] } else { 1 })
            }
        }
    }

    /// ALiBi's usual geometric series, less steep for each later sequence.
    fn slopes(&self, slopes: Slopes) -> Tensor {
        let sequences = if slopes == Slopes::PerHead { 1 } else { self.batch };
        Tensor::from_fn([1, 1, sequences, self.heads], |[_, _, sequence, head]| {
            (-8.0 * (head + 1) as f32 / self.heads as f32).exp2() / (sequence + 1) as f32
        })
    }

    fn rotary_tables(&self, rotation: Rotation) -> Rotary {
        let (Rotation::Halves(columns) | Rotation::Interleaved(columns)) = rotation;
        let table = |function: fn(f64) -> f64| {
            Tensor::from_fn([1, 1, self.seq_k, columns / 2], |[_, _, position, pair]| {
                let frequency = 1e4f64.powf(-2.0 * pair as f64 / columns as f64);
                self.element.round(function(position as f64 * frequency)) as f32
            })
        };
        let interleaved = matches!(rotation, Rotation::Interleaved(_));
        Rotary { cos: table(f64::cos), sin: table(f64::sin), interleaved }
    }
}

impl Inputs {
    /// What attention sees: the problem once new keys and values are in the cache.
    pub fn attended(&self) -> Problem {
        let mut problem = self.problem.clone();
        if let Some(Write { k, v, slots }) = &self.write {
            let [k, v] = fp8::stored(self.serving.fp8.as_ref(), k.clone(), v.clone());
            write_cache(&mut problem.k, &k, slots);
            write_cache(&mut problem.v, &v, slots);
        }
        match &self.append {
            Some(new) => problem.after_in(&self.serving, new),
            None => problem,
        }
    }

    pub fn changes_cache(&self) -> bool {
        self.append.is_some() || self.write.is_some()
    }

    /// Fills every row of Q, K, V, `dout` and `dlse` that belongs to no sequence with NaN.
    pub fn poison_unused_rows(&mut self) {
        let (queries, keys) = (unused_queries(&self.problem), unused_keys(&self.problem));
        let Problem { q, k, v, .. } = &mut self.problem;
        let given = self.dout.iter_mut().chain(&mut self.dlse).map(|tensor| (tensor, &queries));
        for (tensor, unused) in [(q, &queries), (k, &keys), (v, &keys)].into_iter().chain(given) {
            unused.iter().for_each(|&index| tensor.row_mut(index).fill(f32::NAN));
        }
    }
}

/// The index of every row of Q that belongs to no sequence.
pub fn unused_queries(problem: &Problem) -> Vec<[usize; 3]> {
    let of_sequence = |sequence| {
        let queries = 0..problem.seq_q(sequence);
        queries.map(move |query| problem.query_index(Row { sequence, query, head: 0 }))
    };
    all_but(&problem.q, (0..problem.batch()).flat_map(of_sequence))
}

/// The index of every row of K and V that belongs to no sequence.
pub fn unused_keys(problem: &Problem) -> Vec<[usize; 3]> {
    let of_sequence =
        |sequence| (0..problem.seq_k(sequence)).map(move |key| problem.key_index(sequence, key, 0));
    all_but(&problem.k, (0..problem.batch()).flat_map(of_sequence))
}

/// The rows of `tensor`, other than those of any head at the places in `used`.
fn all_but(tensor: &Tensor, used: impl Iterator<Item = [usize; 3]>) -> Vec<[usize; 3]> {
    let [entries, rows, ..] = tensor.shape();
    let mut is_used = vec![false; entries * rows];
    used.for_each(|[entry, row, _]| is_used[entry * rows + row] = true);
    tensor.row_indices().filter(|[entry, row, _]| !is_used[entry * rows + row]).collect()
}

pub fn starts(lengths: &[usize]) -> Vec<i32> {
    let mut starts = vec![0];
    for &length in lengths {
        starts.push(starts[starts.len() - 1] + length as i32);
    }
    starts
}

fn to_i32(lengths: &[usize]) -> Vec<i32> {
    lengths.iter().map(|&length| length as i32).collect()
}

fn shuffled(count: usize, random: &mut SmallRng) -> Vec<i32> {
    let mut numbers: Vec<i32> = (0..count as i32).collect();
    numbers.shuffle(random);
    numbers
}
