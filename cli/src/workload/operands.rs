//! The inputs of a workload on a device, and the call that they make.

use std::collections::BTreeMap;

use anyhow::Result;
use flashcore::{Attention, BlockMask, CacheWrite, DType, Device, RotaryLayout, Tensor};
use flashcore_reference::{self as reference, Alignment, Element, Fp8};

use super::layout::{Geometry, Role};
use super::placed::Placed;
use super::{Fp8Use, Inputs, Latent, Layout, Slopes, SlotType, Tree, Workload};

/// The part of dropout's seed and offset that a call carries. The rest is in device memory.
const SEED: u64 = 0x0123_4567_89ab_cdef;
const OFFSET: u64 = !SEED;

/// The device's copy of every input, by the name that the library knows it by.
pub struct Operands {
    pub workload: Workload,
    tensors: BTreeMap<&'static str, (Placed, Tensor)>,
    rotary_layout: RotaryLayout,
    block_mask: Option<BlockMask>,
}

/// One input, ready to upload.
struct Upload {
    name: &'static str,
    dtype: DType,
    geometry: Geometry,
    /// How many of the four axes the library sees, counted from the last.
    rank: usize,
    period: Vec<u8>,
}

impl Operands {
    pub fn new(device: &Device, workload: &Workload, inputs: &Inputs) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for Upload { name, dtype, geometry, rank, period } in uploads(workload, inputs) {
            let is_written = inputs.changes_cache() && matches!(name, "k" | "v" | "kv");
            let place = if is_written { Placed::guarded } else { Placed::exact };
            let placed = place(device, dtype, geometry)?;
            placed.write(&period)?;
            let Workload { dim, dim_v, .. } = *workload;
            let parts = match (name, workload.latent) {
                ("kv", _) => vec![("k", 0..dim), ("v", dim..dim + dim_v)],
                ("k", Some(_)) => vec![("v", 0..dim_v), ("k_rest", dim_v..dim)],
                ("q", Some(Latent::Qv)) => vec![("qv", 0..dim_v), ("q_rest", dim_v..dim)],
                _ => vec![],
            };
            let parts = parts.into_iter().map(|(name, columns)| (name, placed.columns(columns)));
            let parts: Vec<_> = parts.collect();
            for (name, placed) in parts.into_iter().chain([(name, placed)]) {
                let view = placed.view(&[0, 1, 2, 3][4 - rank..])?;
                tensors.insert(name, (placed, view));
            }
        }
        let rotary = inputs.append.as_ref().and_then(|append| append.rotary.as_ref());
        let rotary_layout = match rotary.is_some_and(|rotary| rotary.interleaved) {
            true => RotaryLayout::Interleaved,
            false => RotaryLayout::Halves,
        };
        let listed = workload.listing.zip(inputs.problem.mask.as_ref());
        let block_mask = listed
            .map(|(listing, mask)| listing.build(workload, mask, &tensors["mask"].1))
            .transpose()?;
        Ok(Self { workload: workload.clone(), tensors, rotary_layout, block_mask })
    }

    /// Puts other values of the same shapes at the same addresses.
    pub fn overwrite(&self, inputs: &Inputs) -> Result<()> {
        let write = |upload: Upload| self.placed(upload.name).write(&upload.period);
        uploads(&self.workload, inputs).into_iter().try_for_each(write)
    }

    pub fn placed(&self, name: &str) -> &Placed {
        &self.tensors[name].0
    }

    /// The tensor as the library sees it.
    pub fn view(&self, name: &str) -> &Tensor {
        &self.tensors[name].1
    }

    /// The write that comes before attention, if there is one.
    pub fn cache_write(&self) -> Option<CacheWrite<'_>> {
        self.workload.written?;
        let [k, v, k_cache, v_cache, slots] =
            ["k_written", "v_written", "k", "v", "slots"].map(|name| self.view(name));
        let is_quantised = self.workload.fp8 == Some(Fp8Use::Cache);
        let descale = |name| is_quantised.then(|| self.view(name));
        let write = CacheWrite::new(k, v, k_cache, v_cache, slots);
        Some(write.descales(descale("k_descale"), descale("v_descale")))
    }

    pub fn attention(&self) -> Attention<'_> {
        let workload = &self.workload;
        let given = |name| self.tensors.get(name).map(|(_, view)| view);
        // Spare rows could be taken for sequences that a block mask is too short for.
        let has_hints =
            workload.length_hints || (workload.listing.is_some() && workload.spare_rows > 0);
        let hint = |packed: &Option<_>, longest| (packed.is_some() && has_hints).then_some(longest);
        let has_qv = workload.latent == Some(Latent::Qv);
        let names = if has_qv { ["q_rest", "k_rest", "v"] } else { ["q", "k", "v"] };
        let [q, k, v] = names.map(|name| self.view(name));
        let mut attention = Attention::new(q, k, v)
            .qv(given("qv"))
            .key_indices(given("key_indices"))
            .scale(workload.scale)
            .alignment(match workload.alignment {
                Alignment::BottomRight => flashcore::Alignment::BottomRight,
                Alignment::TopLeft => flashcore::Alignment::TopLeft,
            })
            .window(workload.window_left, workload.window_right)
            .attention_chunk(workload.chunk)
            .softcap(workload.softcap)
            .sm_margin(workload.sm_margin)
            .deterministic(workload.deterministic)
            .out_dtype(dtype(workload.element))
            .quantize(workload.fp8 == Some(Fp8Use::Quantize))
            .q_descale(given("q_descale"))
            .k_descale(given("k_descale"))
            .v_descale(given(if has_qv { "k_descale" } else { "v_descale" }))
            .splits(workload.splits.map(|splits| splits as usize))
            .max_seqlen_q(hint(&workload.packed_q, workload.seq_q))
            .max_seqlen_k(hint(&workload.packed_k, workload.seq_k))
            .alibi_slopes(given("alibi_slopes"))
            .sinks(given("sinks"))
            .bias_gradient(workload.bias_gradient)
            .dlse(given("dlse"))
            .mask(given("mask").filter(|_| self.block_mask.is_none()))
            .block_mask(&self.block_mask)
            .bias(given("bias"))
            .cu_seqlens_q(given("cu_seqlens_q"))
            .cu_seqlens_k(given("cu_seqlens_k"))
            .tree_mask(given("tree_mask"))
            .cu_seqlens_k_new(given("cu_seqlens_k_new"))
            .rotary_seqlens(given("rotary_seqlens"))
            .seqused_q(given("seqused_q"))
            .seqused_k(given("seqused_k"))
            .block_table(given("block_table"))
            .cache_batch_idx(given("cache_batch_idx"))
            .left_padding(given("left_padding"));
        if let (Some(k_new), Some(v_new)) = (given("k_new"), given("v_new")) {
            attention = attention.append(k_new, v_new);
        }
        if let (Some(cos), Some(sin)) = (given("rotary_cos"), given("rotary_sin")) {
            attention = attention.rotary(cos, sin, self.rotary_layout);
        }
        if let Some(probability) = workload.dropout {
            attention =
                attention.dropout(probability, SEED, OFFSET).dropout_state(given("dropout_state"));
        }
        attention
    }
}

pub fn dtype(element: Element) -> DType {
    match element {
        Element::F16 => DType::F16,
        Element::Bf16 => DType::Bf16,
    }
}

/// Each row of `k`, followed by that of `v`.
pub fn side_by_side(k: &reference::Tensor, v: &reference::Tensor) -> reference::Tensor {
    let [entries, rows, heads, dim] = k.shape();
    let pieces: Vec<_> = k.row_indices().flat_map(|index| [k.row(index), v.row(index)]).collect();
    reference::Tensor::new([entries, rows, heads, dim + v.shape()[3]], pieces.concat())
}

fn uploads(workload: &Workload, inputs: &Inputs) -> Vec<Upload> {
    let Inputs { problem, serving, append, write, dout, dlse } = inputs;
    let half = dtype(workload.element);
    let values = |name, dtype, role: Option<Role>, rank, tensor: &reference::Tensor| {
        let (shape, values) = (tensor.shape(), tensor.period());
        let dtype = if workload.is_e4m3(name) { DType::E4m3 } else { dtype };
        let period = match dtype {
            DType::E4m3 => Fp8::encode(values),
            DType::F32 => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
            DType::I32 => values.iter().flat_map(|&value| (value as i32).to_le_bytes()).collect(),
            DType::Bool => values.iter().map(|&value| u8::from(value != 0.0)).collect(),
            _ => workload.element.encode(values),
        };
        let layout = match name {
            "dout" => workload.dout_layout.unwrap_or(workload.layout),
            "kv" => Layout::Transposed,
            _ => workload.layout,
        };
        let geometry =
            role.map_or(Geometry::contiguous(shape), |role| layout.geometry(role, shape));
        Upload { name, dtype, geometry, rank, period }
    };
    let rank = |packed: &Option<Vec<usize>>| if packed.is_some() { 3 } else { 4 };
    let of_keys =
        |name, role, tensor: &_| values(name, half, Some(role), rank(&workload.packed_k), tensor);
    let mut all = vec![values("q", half, Some(Role::Q), rank(&workload.packed_q), &problem.q)];
    if workload.layout == Layout::SideBySide {
        all.push(of_keys("kv", Role::K, &side_by_side(&problem.k, &problem.v)));
    } else if workload.latent.is_some() {
        all.push(of_keys("k", Role::K, &problem.k));
    } else {
        all.extend([of_keys("k", Role::K, &problem.k), of_keys("v", Role::V, &problem.v)]);
    }

    let sinks =
        problem.sinks.clone().map(|sinks| reference::Tensor::new([1, 1, 1, sinks.len()], sinks));
    let slope_rank = if workload.alibi == Some(Slopes::PerHead) { 1 } else { 2 };
    let tree_rank = if matches!(workload.tree, Some(Tree::Shared(_))) { 2 } else { 3 };
    let bias_type = if workload.f32_bias { DType::F32 } else { half };
    let (append, rotary) = (append.as_ref(), append.as_ref().and_then(|new| new.rotary.as_ref()));
    let fp8 = serving.fp8.clone().unwrap_or_default();
    let descale_rank = if write.is_some() { 1 } else { 2 };
    let optional = [
        ("q_descale", DType::F32, None, descale_rank, fp8.q_descale.as_ref()),
        ("k_descale", DType::F32, None, descale_rank, fp8.k_descale.as_ref()),
        ("v_descale", DType::F32, None, descale_rank, fp8.v_descale.as_ref()),
        ("dout", half, Some(Role::Dout), rank(&workload.packed_q), dout.as_ref()),
        ("mask", DType::Bool, Some(Role::Scores), 4, problem.mask.as_ref()),
        ("bias", bias_type, Some(Role::Scores), 4, problem.bias.as_ref()),
        ("alibi_slopes", DType::F32, None, slope_rank, problem.slopes.as_ref()),
        ("sinks", DType::F32, None, 1, sinks.as_ref()),
        ("k_new", half, Some(Role::Other), rank(&workload.packed_new), append.map(|new| &new.k)),
        ("v_new", half, Some(Role::Other), rank(&workload.packed_new), append.map(|new| &new.v)),
        ("k_written", half, Some(Role::Other), 3, write.as_ref().map(|new| &new.k)),
        ("v_written", half, Some(Role::Other), 3, write.as_ref().map(|new| &new.v)),
        ("tree_mask", DType::Bool, Some(Role::Scores), tree_rank, serving.tree_mask.as_ref()),
        ("rotary_cos", half, None, 2, rotary.map(|rotary| &rotary.cos)),
        ("rotary_sin", half, None, 2, rotary.map(|rotary| &rotary.sin)),
    ];
    for (name, dtype, role, rank, tensor) in optional {
        all.extend(tensor.map(|tensor| values(name, dtype, role, rank, tensor)));
    }
    all.extend(dlse.as_ref().map(|dlse| {
        // The library takes heads before rows, as in the LSE.
        let [entries, rows, heads, _] = dlse.shape();
        let as_lse =
            reference::Tensor::from_fn([1, entries, heads, rows], |[_, entry, head, row]| {
                dlse.at([entry, row, head, 0])
            });
        values("dlse", DType::F32, None, rank(&workload.packed_q) - 1, &as_lse)
    }));
    all.extend(serving.key_indices.as_ref().map(|lists| {
        let [entries, rows, _, count] = lists.shape();
        let geometry = Geometry::contiguous([1, entries, rows, count]);
        let rank = rank(&workload.packed_q) - 1;
        Upload { geometry, ..values("key_indices", DType::I32, None, rank, lists) }
    }));
    all.extend(index_uploads(inputs));
    all.extend(write.as_ref().map(|write| {
        let dtype = if workload.written == Some(SlotType::I32) { DType::I32 } else { DType::I64 };
        let bytes = |slot: &i64| slot.to_le_bytes().into_iter().take(dtype.bytes());
        let geometry = Geometry::contiguous([1, 1, 1, write.slots.len()]);
        Upload {
            name: "slots",
            dtype,
            geometry,
            rank: 1,
            period: write.slots.iter().flat_map(bytes).collect(),
        }
    }));
    all.extend(problem.dropout.map(|dropout| {
        Upload {
            name: "dropout_state",
            dtype: DType::I64,
            geometry: Geometry::contiguous([1, 1, 1, 2]),
            rank: 1,
            period: [dropout.seed.wrapping_sub(SEED), dropout.offset.wrapping_sub(OFFSET)]
                .map(u64::to_le_bytes)
                .concat(),
        }
    }));
    all
}

fn index_uploads(Inputs { problem, serving, .. }: &Inputs) -> impl Iterator<Item = Upload> {
    let upload = |name, rank, rows: &[Vec<i32>]| Upload {
        name,
        dtype: DType::I32,
        geometry: Geometry::contiguous([1, 1, rows.len(), rows[0].len()]),
        rank,
        period: rows.iter().flatten().flat_map(|number| number.to_le_bytes()).collect(),
    };
    let vectors = [
        ("cu_seqlens_q", &problem.queries.starts),
        ("cu_seqlens_k", &problem.keys.starts),
        ("cu_seqlens_k_new", &serving.new_starts),
        ("rotary_seqlens", &serving.rotary_starts),
        ("seqused_q", &problem.queries.used),
        ("seqused_k", &problem.keys.used),
        ("left_padding", &problem.keys.left_padding),
        ("cache_batch_idx", &problem.keys.entry_of),
    ];
    let vectors = vectors.into_iter().filter_map(move |(name, vector)| {
        Some(upload(name, 1, std::slice::from_ref(vector.as_ref()?)))
    });
    vectors.chain(problem.page_table.as_ref().map(|table| upload("block_table", 2, table)))
}
