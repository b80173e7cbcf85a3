//! The suite on the stand-in: it keeps the contract, and it catches every planted fault.
//! The program under test puts a time limit on each of its children.

use std::process::Command;
use ucc_fake_cuda::{FakeCuda, Version};

/// Whether it succeeded, and all that it printed.
fn run(driver: &FakeCuda, arguments: &str) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cuda-contract"));
    let output = command.args(arguments.split(' ')).envs(driver.env()).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn every_version_gives_the_expected_answers() {
    let machines = Version::ALL.map(|version| FakeCuda::new().version(version).devices(2));
    for driver in machines.into_iter().chain([FakeCuda::new().devices(2).peer_group(1)]) {
        let (passed, text) = run(&driver, "contract --device 1");
        assert!(passed && !text.contains("differs") && text.contains("can access GPU 0"), "{text}");
    }
}

#[test]
fn a_broken_contract_fails_the_suite() {
    let (passed, text) =
        run(&FakeCuda::new().fail("cuMemHostRegister", 2, 1), "contract registration");
    assert!(!passed && text.contains("FAILED  registering twice: 1, expected 712"), "{text}");
}

#[test]
fn devices_say_that_they_are_simulated() {
    let (_, text) = run(&FakeCuda::new().version(Version::V12_8).devices(3), "devices");
    assert!(text.starts_with("driver: CUDA 12.8 (simulated)\n"), "{text}");
    assert_eq!(text.matches("(simulated), sm_90").count(), 3, "{text}");
    let (passed, text) = run(&FakeCuda::new().devices(0), "devices");
    assert!(!passed && text.contains("CUDA_ERROR_NO_DEVICE"), "{text}");
}

#[test]
fn the_probes_run_to_their_end() {
    let (passed, text) = run(&FakeCuda::new().version(Version::V12_4).memory_mib(256), "probes");
    assert!(passed && text.contains("loading a module") && text.contains("200 of 200"), "{text}");
    assert_eq!(text.matches("a chain of 18 writes and 14 waits").count(), 2, "{text}");
}

#[test]
fn a_probe_names_the_link_to_each_gpu() {
    let machine = FakeCuda::new().devices(3).peer_group(2).memory_mib(256);
    let (passed, text) = run(&machine, "probes --device 0 reads-from-each-gpu");
    assert!(passed && text.contains("GPU 1 (PCIe)") && text.contains("GPU 2 (no peer"), "{text}");
}

#[test]
fn the_helpers_of_the_check_run_and_notice_a_failure() {
    for action in ["trivial", "hold"] {
        assert_eq!(run(&FakeCuda::new().devices(2), action), (true, String::new()));
        assert!(!run(&FakeCuda::new().fail("cuDevicePrimaryCtxRetain", 1, 999), action).0);
    }
}

#[test]
fn a_correct_exchange_passes() {
    for (seed, version) in (0..).zip(Version::ALL) {
        for arguments in ["exchange", "exchange --kernel"] {
            let outcome = run(&FakeCuda::new().version(version).seed(seed), arguments);
            assert_eq!(outcome, (true, "correct\n".into()));
        }
    }
}

/// One test for each fault: its options, the outcome, and the reason that the driver gives.
macro_rules! planted {
    ($($name:ident: $options:literal => $outcome:literal, $reason:literal;)*) => {$(
        #[test]
        fn $name() {
            let (passed, text) = run(&FakeCuda::new().log(), concat!("exchange --plant ", $options));
            assert!(!passed && text.starts_with($outcome) && text.contains($reason), "{text}");
        }
    )*};
}

planted! {
    catches_no_entry_wait: "no-entry-wait" => "wrong data", "";
    catches_no_entry_wait_with_kernels: "no-entry-wait --kernel" => "wrong data", "";
    catches_no_exit_wait: "no-exit-wait" => "wrong data", "";
    catches_no_exit_wait_with_kernels: "no-exit-wait --kernel" => "wrong data", "";
    catches_source_order_any: "source-order-any" => "wrong data", "";
    catches_a_cache_keyed_by_address: "cache-by-address" => "wrong data", "";
    catches_the_null_stream: "null-stream" => "driver error", "legacy stream";
    catches_opening_its_own_handle: "own-handle" => "driver error", "this process's own";
    catches_a_host_address_as_flag: "host-flag" => "driver error", "no device pointer";
    catches_a_host_dereference: "host-dereference" => "segmentation fault", "";
    catches_an_overrun: "overrun" => "driver error", "past the end";
    catches_an_overrun_in_a_kernel: "overrun --kernel" => "driver error", "offset 12288 of the 12288";
    catches_a_misaligned_access: "misaligned --kernel" => "driver error", "MISALIGNED_ADDRESS";
}
