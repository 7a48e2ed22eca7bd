//! The GPU architectures that kernels are chosen for.

use std::fmt;
use std::str::FromStr;

use flashcore_kernels::occupancy::Sm;
use flashcore_kernels::variants::{Target, Variant};

use crate::Error;

/// A GPU architecture: which instructions a kernel may use, and how much shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arch {
    /// A100 and A30.
    Sm80,
    /// RTX 30 series, A10 and A40.
    Sm86,
    /// RTX 40 series, L4 and L40.
    Sm89,
    /// H100 and H200.
    Sm90a,
}

impl Arch {
    const ALL: [Self; 4] = [Self::Sm80, Self::Sm86, Self::Sm89, Self::Sm90a];

    fn name(self) -> &'static str {
        match self {
            Self::Sm80 => "sm_80",
            Self::Sm86 => "sm_86",
            Self::Sm89 => "sm_89",
            Self::Sm90a => "sm_90a",
        }
    }

    /// The most shared memory that one block can have.
    pub(crate) fn shared_bytes_limit(self) -> u32 {
        match self {
            Self::Sm80 => Target::Sm80.shared_bytes_limit(),
            Self::Sm86 | Self::Sm89 => 99 * 1024,
            Self::Sm90a => Target::Sm90a.shared_bytes_limit(),
        }
    }

    /// What one of its SMs can hold.
    pub(crate) fn sm(self) -> Sm {
        match self {
            Self::Sm80 => Sm::SM_80,
            Self::Sm86 => Sm::SM_86,
            Self::Sm89 => Sm::SM_89,
            Self::Sm90a => Sm::SM_90,
        }
    }

    /// The target whose kernels are the fastest here.
    pub(crate) fn target(self) -> Target {
        if self == Self::Sm90a { Target::Sm90a } else { Target::Sm80 }
    }

    pub(crate) fn runs(self, variant: &Variant) -> bool {
        [Target::Sm80, self.target()].contains(&variant.target)
            && variant.resources().shared_bytes <= self.shared_bytes_limit()
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Arch {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = Self::ALL.into_iter().find(|arch| arch.name() == name);
        known.ok_or_else(|| Error::InvalidArgument {
            argument: "arch",
            reason: format!("is {name:?}; use one of {}", Self::ALL.map(Self::name).join(", ")),
        })
    }
}
