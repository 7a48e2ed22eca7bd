//! Turns a row of the variant table into a PTX entry point.

/// Defines the kernel `$name` for a variant, given in its `Debug` form.
#[macro_export]
macro_rules! entry {
    ($name:ident, Variant { target: $target:ident, element: $element:ident, kernel: $family:ident $(($config:expr))? }) => {
        #[allow(unused_imports)]
        use $crate::{
            abi, backward, forward,
            tile::Blocks,
            variants::{Scores::*, *},
        };
        type E = $crate::isa::$element;
        $crate::declare_dynamic_shared_mem!();
        $crate::entry!(@$family $name $(, $config)?);
    };

    (@hopper_config $config:expr) => {
        struct Compiled;
        impl forward::hopper::Config for Compiled {
            const TILE: Hopper = $config;
            type Given = E;
            type Element = <E as forward::hopper::Multiplied<{ Self::TILE.has_fp8_cache() }>>::As;
            type Narrow = $crate::isa::E4m3<{ Self::TILE.narrow_panel_bytes() }>;
            type Keys = Blocks<{ Self::TILE.block_n as usize / 16 }>;
            type DimQk = Blocks<{ Self::TILE.dim_qk as usize / 16 }>;
            type DimV = Blocks<{ Self::TILE.dim_v as usize / 16 }>;
        }
    };

    (@HopperFp8 $name:ident, $config:expr) => {
        #[allow(unused_imports)]
        use $crate::variants::Fp8Step::*;
        const FP8: HopperFp8 = $config;
        $crate::entry!(@hopper_config FP8.loaders());
        impl forward::hopper::fp8::Config for Compiled {
            const FP8: HopperFp8 = FP8;
            type Part = Blocks<{ FP8.part_v as usize / 16 }>;
        }

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::HopperForward) {
            let maps = $crate::parameter_address!($name);
            const REGISTERS: [u32; 2] = FP8.registers();
            let run = forward::hopper::fp8::run::<Compiled, { REGISTERS[0] }, { REGISTERS[1] }>;
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { run(&params.forward, maps) }
        }
    };

    (@Hopper $name:ident, $config:expr) => {
        $crate::entry!(@hopper_config $config);

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::HopperForward) {
            let maps = $crate::parameter_address!($name);
            const REGISTERS: [u32; 2] = <Compiled as forward::hopper::Config>::TILE.registers();
            let run = forward::hopper::run::<Compiled, { REGISTERS[0] }, { REGISTERS[1] }>;
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { run(&params.forward, maps) }
        }
    };

    (@Ampere $name:ident, $config:expr) => {
        const TILE: Ampere = $config;
        struct Compiled;
        impl forward::ampere::Config for Compiled {
            const TILE: Ampere = TILE;
            type Element = E;
            type Queries = Blocks<{ TILE.block_m as usize / 16 }>;
            type Keys = Blocks<{ TILE.block_n as usize / 16 }>;
            type DimQk = Blocks<{ TILE.dim_qk as usize / 16 }>;
            type DimV = Blocks<{ TILE.dim_v as usize / 16 }>;
        }

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::Forward) {
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { forward::ampere::run::<Compiled, { TILE.strips() as usize }>(&params) }
        }
    };

    (@Lean $name:ident, $config:expr) => {
        const TILE: Lean = $config;
        #[derive(Clone, Copy)]
        struct Compiled;
        impl forward::lean::Config for Compiled {
            const TILE: Lean = TILE;
            type Element = E;
            type Keys = Blocks<{ TILE.block_n as usize / 16 }>;
            type Dim = Blocks<{ TILE.dim as usize / 16 }>;
        }

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::Forward) {
            const TEAM: [usize; 2] = [TILE.warps as usize, TILE.cluster_blocks as usize];
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { forward::lean::run::<Compiled, { TEAM[0] }, { TEAM[1] }>(&params) }
        }
    };

    (@Wide $name:ident, $config:expr) => {
        struct Compiled;
        impl forward::wide::Config for Compiled {
            const TILE: Wide = $config;
            type Element = E;
            type DimV = Blocks<{ Self::TILE.dim_v as usize / 16 }>;
            type HalfDim = Blocks<{ Self::TILE.dim_v as usize / 32 }>;
            type Piece = Blocks<{ Self::TILE.piece() as usize / 16 }>;
            type OwnDim = Blocks<{ Self::TILE.own_dim() as usize / 16 }>;
        }

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::HopperWide) {
            let maps = $crate::parameter_address!($name);
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { forward::wide::run::<Compiled>(&params.wide, maps) }
        }
    };

    (@Tiled $name:ident, $config:expr) => {
        use $crate::variants::{Layout::*, Reduce::*, RowState::*};
        const TILE: Tiled = $config;
        const _: () = if let Some(rule) = TILE.broken_rule() { panic!("{}", rule) };
        const _: Option<$crate::isa::F16> = None::<E>;
        #[derive(Clone, Copy)]
        struct Compiled;
        impl forward::tiled::Config for Compiled {
            const TILE: Tiled = TILE;
            type Rows = Blocks<{ TILE.patch_rows() as usize / 16 }>;
            type Keys = Blocks<{ (TILE.block_n / TILE.warps_across()) as usize / 16 }>;
            type Dim = Blocks<{ (TILE.dim / TILE.warps_across()) as usize / 16 }>;
        }
        $crate::keep_loops_rolled!();

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::Forward) {
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { forward::tiled::run::<Compiled>(&params) }
        }
    };

    (@HopperBackward $name:ident, $config:expr) => {
        $crate::entry!(@backward_config $config.0, 1);

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::HopperBackward) {
            let maps = $crate::parameter_address!($name);
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { backward::hopper::run::<Compiled>(&params.backward, maps) }
        }
    };

    (@TwoPassBackward $name:ident, $config:expr) => {
        struct Compiled;
        impl backward::two_pass::Config for Compiled {
            const TILE: BackwardTile = $config.0;
            type Element = E;
            type DimQk = Blocks<{ Self::TILE.dim_qk as usize / 16 }>;
            type DimV = Blocks<{ Self::TILE.dim_v as usize / 16 }>;
        }

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::HopperBackward) {
            let maps = $crate::parameter_address!($name);
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { backward::two_pass::run::<Compiled>(&params.backward, maps) }
        }
    };

    (@WideBackward $name:ident, $config:expr) => {
        struct Compiled;
        impl backward::wide::Config for Compiled {
            const TILE: BackwardTile = $config.0;
            type Element = E;
        }

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::HopperBackward) {
            let maps = $crate::parameter_address!($name);
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { backward::wide::run::<Compiled>(&params.backward, maps) }
        }
    };

    (@AmpereBackward $name:ident, $config:expr) => {
        $crate::entry!(@backward_config $config.0, $config.strips());

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::Backward) {
            const STRIPS: usize = <Compiled as backward::Config>::STRIPS as usize;
            const DQ_STRIPS: usize = <Compiled as backward::Config>::DQ_STRIPS as usize;
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { backward::ampere::run::<Compiled, STRIPS, DQ_STRIPS>(&params) }
        }
    };

    (@backward_config $config:expr, $strips:expr) => {
        const TILE: BackwardTile = $config;
        const WARPS_PER_KEY: u32 = TILE.warps_per_key($strips);
        const _: () = assert!(
            WARPS_PER_KEY == 1 || (TILE.dim_qk / WARPS_PER_KEY % abi::PANEL_COLUMNS == 0
                && TILE.dim_v / WARPS_PER_KEY % abi::PANEL_COLUMNS == 0),
            "warps that share keys need whole panels of their gradients"
        );
        #[derive(Clone, Copy)]
        struct Compiled;
        impl backward::Config for Compiled {
            const TILE: BackwardTile = TILE;
            const STRIPS: u32 = $strips;
            type Element = E;
            type Queries = Blocks<{ TILE.block_m as usize / 16 }>;
            type Part = Blocks<{ TILE.part_m as usize / 16 }>;
            type Keys = Blocks<{ TILE.block_n as usize / 16 }>;
            type DimQk = Blocks<{ TILE.dim_qk as usize / 16 }>;
            type DimV = Blocks<{ TILE.dim_v as usize / 16 }>;
            type Slice = Blocks<{ (TILE.part_m / WARPS_PER_KEY).div_ceil(16) as usize }>;
            type DkColumns = Blocks<{ (TILE.dim_qk / WARPS_PER_KEY) as usize / 16 }>;
            type DvColumns = Blocks<{ (TILE.dim_v / WARPS_PER_KEY) as usize / 16 }>;
        }
    };

    (@Clear $name:ident) => {
        const _: () = assert!(<E as $crate::isa::Half>::ELEMENT as u8 == UNTYPED as u8);

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::Clear) {
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { forward::clear::run(&params) }
        }
    };

    (@Balance $name:ident) => {
        const _: () = assert!(<E as $crate::isa::Half>::ELEMENT as u8 == UNTYPED as u8);

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::Balance) {
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { forward::balance::run(&params) }
        }
    };

    (@BlockMask $name:ident) => {
        const _: () = assert!(<E as $crate::isa::Half>::ELEMENT as u8 == UNTYPED as u8);

        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::MaskBuild) {
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { forward::block_mask::run(&params) }
        }
    };

    (@BackwardPrepare $name:ident) => { $crate::entry!(@sweep $name, backward::prepare, Backward); };
    (@BackwardFinish $name:ident) => { $crate::entry!(@sweep $name, backward::finish, Backward); };
    (@BiasGradient $name:ident) => { $crate::entry!(@sweep $name, backward::bias, BiasGradient); };
    (@BiasSum $name:ident) => { $crate::entry!(@sweep $name, backward::bias::sum, BiasSum); };
    (@Combine $name:ident) => { $crate::entry!(@sweep $name, forward::combine, Combine); };
    (@Merge $name:ident) => { $crate::entry!(@sweep $name, forward::merge, Merge); };
    (@Quantize $name:ident) => { $crate::entry!(@sweep $name, forward::quantize, Quantize); };
    (@Append $name:ident) => { $crate::entry!(@sweep $name, forward::append, Append); };

    (@sweep $name:ident, $($module:ident)::+, $params:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(params: abi::$params) {
            // SAFETY: the host launches this with the parameters and resources that it planned.
            unsafe { $($module::)+run::<E>(&params) }
        }
    };
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    crate::isa::thread::trap()
}
