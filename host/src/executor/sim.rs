//! Runs plans on the CPU.

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

use flashcore_kernels::variants::Element;
use flashcore_sim as sim;

use super::{Description, Executor};
use crate::plan::{Launch, Machine, MapElement, TensorMapLayout};
use crate::{Arch, Error, Result};

type Progress = Box<dyn Fn(u64, u64) + Send + Sync>;

/// A simulated device.
pub struct Simulator {
    description: Description,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    memory: sim::Memory,
    seed: u64,
    progress: Option<Progress>,
    counters: sim::Counters,
}

impl Simulator {
    /// Takes its sizes from a common card of the architecture, so that it gets that card's plans.
    pub(crate) fn new(arch: Arch) -> Self {
        let (sm_count, l2_megabytes) = match arch {
            Arch::Sm80 => (108, 40),
            Arch::Sm86 => (84, 6),
            Arch::Sm89 => (128, 72),
            Arch::Sm90a => (132, 50),
        };
        let description = Description {
            name: "simulator".into(),
            machine: Machine { arch, sm_count },
            l2_bytes: l2_megabytes << 20,
            driver_version: None,
        };
        Self { description, state: Mutex::default() }
    }

    /// Chooses the order in which warps take turns.
    pub fn set_seed(&self, seed: u64) {
        self.state().seed = seed;
    }

    /// Has each launch report the blocks finished and the blocks in all, from any thread.
    pub fn set_progress(&self, progress: impl Fn(u64, u64) + Send + Sync + 'static) {
        self.state().progress = Some(Box::new(progress));
    }

    /// What the launches since the last call did.
    pub fn take_counters(&self) -> sim::Counters {
        std::mem::take(&mut self.state().counters)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn launch(&mut self, Launch { kernel, blocks, parameters }: &Launch) -> Result<()> {
        let parse = |ptx: String| sim::Kernel::parse(&ptx, &kernel.name);
        let decoded = kernel.loaded(|ptx| parse(ptx).map_err(|error| kernel.load_error(error)))?;
        let parameters = parameters.encode(encode_tensor_map)?;
        let resources = kernel.variant.resources();
        let (grid, block) = ([*blocks, 1, 1], [resources.threads, 1, 1]);
        let mut launch = sim::Launch::new(grid, block, resources.shared_bytes, parameters.bytes());
        launch.seed = self.seed;
        launch.progress = self.progress.as_deref().map(|progress| progress as _);
        self.counters += &decoded.launch(&mut self.memory, &launch).map_err(refusal)?;
        Ok(())
    }
}

fn encode_tensor_map(layout: &TensorMapLayout) -> Result<[u8; 128]> {
    let map = sim::TensorMap {
        element: match layout.element {
            MapElement::Byte | MapElement::NarrowByte => sim::Element::U8,
            MapElement::Half(Element::F16) => sim::Element::F16,
            MapElement::Half(Element::Bf16) => sim::Element::Bf16,
        },
        base: layout.base,
        dims: layout.dims(),
        strides_bytes: layout.strides_bytes(),
        box_dims: layout.box_dims(),
        swizzle: match layout.element {
            MapElement::NarrowByte => sim::Swizzle::Bytes64,
            MapElement::Byte | MapElement::Half(_) => sim::Swizzle::Bytes128,
        },
    };
    map.encode().map_err(refusal)
}

fn refusal(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Simulator(Box::new(error))
}

impl Executor for Simulator {
    fn description(&self) -> &Description {
        &self.description
    }

    fn address_space(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        self.state().memory.allocate(bytes as u64).map_err(|_| Error::OutOfMemory { bytes })
    }

    fn free(&self, address: u64) -> Result<()> {
        self.state().memory.free(address).map_err(refusal)
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.state().memory.read(address, bytes).map_err(refusal)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.state().memory.write(address, bytes).map_err(refusal)
    }

    fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        self.state().memory.fill(address, bytes as u64, 0).map_err(refusal)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn run(&self, launches: &[Launch], _stream: *mut c_void) -> Result<()> {
        let mut state = self.state();
        launches.iter().try_for_each(|launch| state.launch(launch))
    }
}
