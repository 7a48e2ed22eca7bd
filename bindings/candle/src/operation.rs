//! Attention as an operation in candle's graph.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use candle_core::backend::BackendStorage;
use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, DType, Error, Layout, Result, Shape, Storage, StorageRef,
    Tensor, bail,
};
use flashcore::{Attention, Gradients, RawTensor};

use crate::launch::{Launch, on_gpu, unwritten};

/// The elements in the 16 bytes that kernels move at once.
const VECTOR: usize = 8;

/// The options of one call, and what its backward pass will need.
#[derive(Default)]
pub struct Operation {
    scale: f32,
    window: (Option<usize>, Option<usize>),
    softcap: Option<f32>,
    longest: Option<(usize, usize)>,
    tensors: Vec<(&'static str, Tensor)>,
    is_tracked: bool,
    lse: OnceLock<Tensor>,
}

/// A tensor by its name, which nothing can change for as long as this lives.
type Held<'t> = (&'static str, (StorageRef<'t>, &'t Layout));

/// The tensors of a launch, by their names.
type Raw = BTreeMap<&'static str, RawTensor>;

impl Operation {
    pub fn new(scale: f32, window_left: Option<usize>, window_right: Option<usize>) -> Self {
        Self { scale, window: (window_left, window_right), ..Self::default() }
    }

    /// 0 is no softcap.
    pub fn softcap(self, softcap: f32) -> Self {
        Self { softcap: (softcap != 0.0).then_some(softcap), ..self }
    }

    pub fn longest(self, queries: usize, keys: usize) -> Self {
        Self { longest: Some((queries, keys)), ..self }
    }

    /// Adds one of the tensors that [`describe`](Self::describe) looks for.
    pub fn with(mut self, name: &'static str, tensor: Option<&Tensor>) -> Self {
        self.tensors.extend(tensor.map(|tensor| (name, tensor.clone())));
        self
    }

    pub fn apply(self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let is_tracked = [q, k, v].iter().any(|tensor| tensor.track_op());
        aligned(q)?.apply_op3(&aligned(k)?, &aligned(v)?, Self { is_tracked, ..self })
    }

    fn hold<'t>(&'t self, others: &[(&'static str, &'t Tensor)]) -> Vec<Held<'t>> {
        let own = self.tensors.iter().map(|(name, tensor)| (*name, tensor));
        let all = own.chain(others.iter().copied());
        all.map(|(name, tensor)| (name, tensor.storage_and_layout())).collect()
    }

    fn describe<'r>(&self, raw: &'r Raw) -> Attention<'r, RawTensor> {
        Attention::new(&raw["q"], &raw["k"], &raw["v"])
            .scale(self.scale)
            .window(self.window.0, self.window.1)
            .softcap(self.softcap)
            .max_seqlen_q(self.longest.map(|(queries, _)| queries))
            .max_seqlen_k(self.longest.map(|(_, keys)| keys))
            .alibi_slopes(raw.get("alibi_slopes"))
            .cu_seqlens_q(raw.get("seqlens_q"))
            .cu_seqlens_k(raw.get("seqlens_k"))
            .seqused_k(raw.get("seqused_k"))
            .block_table(raw.get("block_table"))
    }
}

impl CustomOp3 for Operation {
    fn name(&self) -> &'static str {
        "flashcore"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        bail!("FlashCore runs only on NVIDIA GPUs; move the tensors with `to_device`")
    }

    fn cuda_fwd(
        &self,
        q: &CudaStorage,
        q_layout: &Layout,
        k: &CudaStorage,
        k_layout: &Layout,
        v: &CudaStorage,
        v_layout: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let (device, stream, held) = (&q.device, q.device.cuda_stream(), self.hold(&[]));
        let (mut out, mut lse);
        let mut launch = Launch::new(device, &stream);
        let mut raw = read_all(&mut launch, &held)?;
        for (name, storage, layout) in [("q", q, q_layout), ("k", k, k_layout), ("v", v, v_layout)]
        {
            raw.insert(name, launch.read(name, storage, layout)?);
        }
        let gpu = launch.gpu()?;
        let plan = self.describe(&raw).plan(&gpu).map_err(Error::wrap)?;

        out = unwritten(device, plan.out_shape(), q.dtype())?;
        lse =
            self.is_tracked.then(|| unwritten(device, plan.lse_shape(), DType::F32)).transpose()?;
        let raw_out = launch.write(&mut out, plan.out_shape())?;
        let raw_lse = lse.as_mut().map(|lse| launch.write(lse, plan.lse_shape())).transpose()?;
        // SAFETY: every buffer is this device's, and candle frees it only after the work of this
        // stream. The results are fresh, and the library's device is never closed.
        launch.with_workspace(plan.workspace_bytes(), |workspace| unsafe {
            plan.launch(&raw_out, raw_lse.as_ref(), workspace, launch.raw_stream())
        })?;
        drop(launch);
        if let Some(lse) = lse {
            self.lse.get_or_init(|| into_tensor(lse, plan.lse_shape()));
        }
        Ok((out, plan.out_shape().into()))
    }

    fn bwd(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        out: &Tensor,
        dout: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        if self.tensors.iter().any(|(name, tensor)| *name == "alibi_slopes" && tensor.track_op()) {
            bail!("`alibi_slopes` needs a gradient, which FlashCore does not compute; detach it");
        }
        let lse = self.lse.get().expect("a tracked forward pass keeps its LSE");
        let held =
            self.hold(&[("q", q), ("k", k), ("v", v), ("out", out), ("lse", lse), ("dout", dout)]);
        let device = q.device().as_cuda_device()?;
        let stream = device.cuda_stream();
        let like = |input: &Tensor| unwritten(device, input.dims(), input.dtype());
        let (mut dq, mut dk, mut dv) = (like(q)?, like(k)?, like(v)?);

        let mut launch = Launch::new(device, &stream);
        let (raw, gpu) = (read_all(&mut launch, &held)?, launch.gpu()?);
        let plan = self.describe(&raw).plan_backward(&gpu, &raw["out"], &raw["lse"], &raw["dout"]);
        let plan = plan.map_err(Error::wrap)?;
        let gradients = Gradients::new(
            launch.write(&mut dq, q.dims())?,
            launch.write(&mut dk, k.dims())?,
            launch.write(&mut dv, v.dims())?,
            None,
        );
        // SAFETY: as in the forward pass.
        launch.with_workspace(plan.workspace_bytes(), |workspace| unsafe {
            plan.launch(&gradients, workspace, launch.raw_stream())
        })?;
        drop(launch);
        let of = |input: &Tensor, gradient| {
            input.track_op().then(|| into_tensor(gradient, input.dims()))
        };
        Ok((of(q, dq), of(k, dk), of(v, dv)))
    }
}

fn read_all<'a>(launch: &mut Launch<'a>, held: &'a [Held]) -> Result<Raw> {
    let read = |(name, (storage, layout)): &'a Held| {
        Ok((*name, launch.read(name, on_gpu(name, storage)?, layout)?))
    };
    held.iter().map(read).collect()
}

fn into_tensor(storage: CudaStorage, shape: &[usize]) -> Tensor {
    Tensor::from_storage(Storage::Cuda(storage), shape, BackpropOp::none(), false)
}

/// The tensor itself if its rows are contiguous and start on whole vectors, or else a copy.
fn aligned(tensor: &Tensor) -> Result<Tensor> {
    let whole = |elements: &usize| elements.is_multiple_of(VECTOR);
    match tensor.stride() {
        [outer @ .., 1] if outer.iter().all(whole) && whole(&tensor.layout().start_offset()) => {
            Ok(tensor.clone())
        }
        _ => tensor.force_contiguous(),
    }
}
