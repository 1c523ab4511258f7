use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    // NCCL closes the library while our threads run, and some versions then call into it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librustnet.so");
    // The NVLS guard's ways in: see src/abi/entry.rs.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-e,rustnet_on_exec");
    for object in cc::Build::new().file("src/abi/entry.c").try_compile_intermediates()? {
        println!("cargo::rustc-cdylib-link-arg={}", object.display());
    }
    println!("cargo::rerun-if-changed=src/abi/entry.c");
    println!("cargo::rerun-if-changed=build.rs");

    // The library that src/compat/library_alias.rs embeds. The first only gives it a name to depend
    // on.
    let output_directory = PathBuf::from(env::var("OUT_DIR")?);
    link_empty_library(&output_directory.join("dependency.so"), "librustnet.so", None)?;
    link_empty_library(
        &output_directory.join("alias.so"),
        "libnccl-net.so",
        Some(&output_directory.join("dependency.so")),
    )
}

fn link_empty_library(
    output_path: &Path,
    soname: &str,
    dependency: Option<&Path>,
) -> Result<(), Box<dyn Error>> {
    let mut link_command = cc::Build::new().debug(false).try_get_compiler()?.to_command();
    link_command.args(["-shared", "-nostdlib", "-s", "-Wl,--no-as-needed,-z,noexecstack"]);
    link_command.arg(format!("-Wl,-soname,{soname}")).arg("-o").arg(output_path).args(dependency);
    link_command.args(["-x", "c", "/dev/null"]);
    if link_command.status()?.success() {
        Ok(())
    } else {
        Err(format!("{link_command:?} failed").into())
    }
}
