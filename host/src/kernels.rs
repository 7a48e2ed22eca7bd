//! The kernels of one device, each loaded when it is first launched.

use std::any::Any;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use flashcore_kernels::variants;

use crate::catalog::{Catalog, CompiledKernel};
use crate::plan::{Machine, Recent};
use crate::tuning::{TuningEntry, TuningTable, family_and_parameters};
use crate::{Error, Result};

/// A variant, its PTX, and what an executor has made of it.
pub(crate) struct Kernel {
    /// Whether it may run without being asked for by name.
    pub is_default: bool,
    compiled: CompiledKernel,
    loading: Mutex<()>,
    loaded: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Kernel {
    pub fn new(compiled: CompiledKernel) -> Self {
        let variant = compiled.variant;
        Self {
            is_default: variant.is_dispatchable() && variants::shipped().any(|row| row == variant),
            compiled,
            loading: Mutex::new(()),
            loaded: OnceLock::new(),
        }
    }

    /// Whether it computes attention, as opposed to a step before or after.
    pub fn is_forward(&self) -> bool {
        crate::plan::family_of(self).is_some()
    }

    /// Whether it computes gradients, as opposed to a step before or after.
    pub fn is_backward(&self) -> bool {
        crate::plan::backward_family(self).is_some()
    }

    pub fn load_error(&self, reason: impl ToString) -> Error {
        Error::KernelLoad { what: format!("kernel {}", self.name), reason: reason.to_string() }
    }

    /// What `load` makes of the PTX. It succeeds at most once, however many threads ask.
    pub fn loaded<T: Any + Send + Sync>(
        &self,
        load: impl FnOnce(String) -> Result<T>,
    ) -> Result<&T> {
        if self.loaded.get().is_none() {
            let _turn = self.loading.lock().unwrap_or_else(PoisonError::into_inner);
            if self.loaded.get().is_none() {
                let loaded = load(self.ptx().map_err(|error| self.load_error(error))?)?;
                self.loaded.get_or_init(|| Box::new(loaded));
            }
        }
        Ok(self.loaded.wait().downcast_ref().expect("a kernel belongs to one executor"))
    }
}

impl std::ops::Deref for Kernel {
    type Target = CompiledKernel;

    fn deref(&self) -> &CompiledKernel {
        &self.compiled
    }
}

/// An entry of a tuning table, and the kernels that it names.
#[derive(Clone)]
pub(crate) struct Tuned {
    pub entry: TuningEntry,
    pub machine: Machine,
    named: Vec<usize>,
}

/// Kernels with distinct names, and what is known of their speed.
#[derive(Clone, Default)]
pub(crate) struct Kernels {
    all: Vec<Arc<Kernel>>,
    tuned: Vec<Tuned>,
    pub recent: Recent,
}

impl std::ops::Index<usize> for Kernels {
    type Output = Kernel;

    fn index(&self, position: usize) -> &Kernel {
        &self.all[position]
    }
}

impl Kernels {
    /// These kernels and a catalog's, which replace those of the same name.
    pub fn with(&self, catalog: &Catalog) -> Self {
        let mut kernels = self.clone();
        for compiled in catalog.kernels() {
            kernels.insert(Kernel::new(compiled.clone()));
        }
        kernels.resolve_tuning()
    }

    /// These kernels, with a table's entries ahead of the known ones.
    pub fn with_tuning(&self, table: TuningTable) -> Self {
        let added = table.entries.into_iter().filter_map(|entry| {
            let machine = Machine { arch: entry.arch.parse().ok()?, sm_count: entry.sm_count };
            Some(Tuned { entry, machine, named: Vec::new() })
        });
        let tuned = added.chain(self.tuned.iter().cloned()).collect();
        Self { all: self.all.clone(), tuned, recent: Recent::default() }.resolve_tuning()
    }

    /// Finds the kernels of each entry now, so that no call has to.
    fn resolve_tuning(mut self) -> Self {
        let described: Vec<_> = self.iter().map(|k| family_and_parameters(&k.variant)).collect();
        for Tuned { entry, named, .. } in &mut self.tuned {
            let is_named = |&at: &usize| described[at].as_ref().is_some_and(|k| entry.names(k));
            *named = (0..described.len()).filter(is_named).collect();
        }
        self
    }

    /// The entries that name some kernel.
    pub fn tuned(&self) -> impl Iterator<Item = &Tuned> {
        self.tuned.iter().filter(|tuned| !tuned.named.is_empty())
    }

    pub fn named_by<'d>(&'d self, tuned: &'d Tuned) -> impl Iterator<Item = &'d Kernel> {
        tuned.named.iter().map(|&at| &self[at])
    }

    pub fn insert(&mut self, kernel: Kernel) {
        self.recent = Recent::default();
        match self.all.iter_mut().find(|known| known.name == kernel.name) {
            Some(known) => *known = Arc::new(kernel),
            None => self.all.push(Arc::new(kernel)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Kernel> + Clone {
        self.all.iter().map(|kernel| &**kernel)
    }

    pub fn named(&self, name: &str) -> Result<&Kernel> {
        self.find("kernel", name, Kernel::is_forward)
    }

    pub fn named_backward(&self, name: &str) -> Result<&Kernel> {
        self.find("backward_kernel", name, Kernel::is_backward)
    }

    fn find(
        &self,
        argument: &'static str,
        name: &str,
        suits: fn(&Kernel) -> bool,
    ) -> Result<&Kernel> {
        self.iter().find(|kernel| kernel.name == name).ok_or_else(|| {
            let known = self.iter().filter(|kernel| suits(kernel));
            let known: Vec<_> = known.map(|kernel| &*kernel.name).collect();
            let reason = format!("is {name:?}; use one of {}", known.join(", "));
            Error::InvalidArgument { argument, reason }
        })
    }
}
