//! Generates types only. Nothing is linked: libibverbs is loaded with `dlopen`.

use std::{env, error::Error, path::PathBuf};

use bindgen::{Builder, EnumVariation, MacroTypeVariation};

fn main() -> Result<(), Box<dyn Error>> {
    let output_directory = PathBuf::from(env::var("OUT_DIR")?);
    let create_builder = || {
        Builder::default()
            .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
            .ignore_functions()
            .derive_default(true)
            .generate_comments(false)
            .prepend_enum_name(false)
            .default_enum_style(EnumVariation::Consts)
    };
    create_builder()
        .header("../../include/nccl_tuner.h")
        .header("../../include/nccl_profiler.h")
        .allowlist_file(".*/nccl_(net|tuner|profiler).h")
        .default_macro_constant_type(MacroTypeVariation::Signed)
        .generate()?
        .write_to_file(output_directory.join("nccl.rs"))?;
    create_builder()
        .header_contents("verbs.h", "#include <infiniband/verbs.h>")
        // A cross compiler does not search /usr/include, and the header is architecture-independent.
        .clang_arg("-idirafter/usr/include")
        .allowlist_type("ibv_.*|verbs_context")
        .allowlist_var("IBV_.*")
        .generate()?
        .write_to_file(output_directory.join("verbs.rs"))?;
    Ok(())
}
