use anyhow::Result;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::Step::{Post, Wait};
use super::*;

/// The programs of files named `0.json`, `1.json` and so on.
fn load(files: &[impl AsRef<[u8]>]) -> Result<Vec<Program>> {
    let read = |(rank, bytes): (usize, &[u8])| parse(&format!("{rank}.json"), bytes.to_vec());
    let recordings =
        files.iter().map(AsRef::as_ref).enumerate().map(read).collect::<Result<_>>()?;
    Trace { name: "trace".into(), recordings, is_shared: false, left_out: Vec::new() }
        .programs(files.len(), false)
}

fn programs(files: &[Value]) -> Vec<Program> {
    load(&Vec::from_iter(files.iter().map(Value::to_string))).unwrap()
}

#[track_caller]
fn assert_refused(files: &[Value], parts: &[&str]) {
    let error = load(&Vec::from_iter(files.iter().map(Value::to_string))).unwrap_err();
    let message = format!("{error:#}");
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

fn entry(comms: &str, input: usize, output: usize) -> Value {
    json!({"comms": comms, "in_msg_size": input, "out_msg_size": output, "dtype": "float32"})
}

fn with(mut entry: Value, more: Value) -> Value {
    entry.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    entry
}

fn alltoallv(sent: [usize; 2], received: [usize; 2]) -> Value {
    let entry = entry("all_to_allv", sent.iter().sum(), received.iter().sum());
    with(entry, json!({"in_split": sent, "out_split": received}))
}

fn transfer(comms: &str, from: usize, to: usize) -> Value {
    with(entry(comms, 4, 4), json!({"src_rank": from, "dst_rank": to}))
}

/// A node in the old layout or the new. `tail` is its inputs after the tensor.
fn node(is_new: bool, id: usize, tensors: Option<(&str, [usize; 2])>, tail: Value) -> Value {
    let mut inputs = tail.as_array().unwrap().clone();
    let (mut outputs, mut types) = (Vec::new(), Vec::new());
    if let Some((dtype, [input, output])) = tensors {
        inputs.insert(0, json!([[1, 2, 0, input, 4, "cuda:0"]]));
        outputs.push(json!([3, 4, 0, output, 4, "cuda:0"]));
        types.push(format!("GenericList[Tensor({dtype})]"));
    }
    let sides = match is_new {
        true => json!({
            "inputs": {"values": inputs, "types": types},
            "outputs": {"values": outputs, "types": types},
        }),
        false => json!({"inputs": inputs, "input_types": types, "outputs": outputs}),
    };
    with(json!({"id": id, "name": "record_param_comms"}), sides)
}

#[test]
fn basic_entries_wait_where_the_trace_does() {
    let request = |number: usize| with(entry("all_reduce", 8, 8), json!({"req": number}));
    let wait = |number: usize| json!({"comms": "wait", "req": number});
    let compute = json!({"compute": "gemm"});
    let file = json!([wait(9), request(1), request(2), compute, wait(2), entry("AllReduce", 1, 1)]);
    let program = &programs(&[file.clone(), file])[1];
    assert_eq!(program.steps, [Post(0), Post(1), Wait(1), Post(2), Wait(2), Wait(0)]);
    assert_eq!(program.describe(&program.calls[2]), "1.json: entry 6 (allreduce of 1 float32)");
}

#[test]
fn calls_that_nobody_waits_for_do_not_pile_up() {
    let request = |number| with(entry("all_reduce", 8, 8), json!({"req": number}));
    let steps = &programs(&[Value::from_iter((0..20).map(request))])[0].steps;
    assert_eq!(steps[15..19], [Post(15), Post(16), Wait(0), Post(17)]);
}

#[test]
fn dlrm_sizes_are_bytes_and_its_splits_elements() {
    let file = |sent: [usize; 2], received: [usize; 2]| {
        json!([
            {"comms": "all_to_all", "msg_size": 48, "in_split": sent, "out_split": received,
             "dtype": "torch.int64"},
            {"comms": "all_reduce", "msg_size": 128, "dtype": "torch.float32"},
        ])
    };
    let calls = &programs(&[file([2, 5], [2, 4]), file([4, 1], [5, 1])])[0].calls;
    assert_eq!(calls[0].to_string(), "alltoallv of 7 int64 in and 6 out");
    assert_eq!(calls[1].to_string(), "allreduce of 32 float32");
}

#[test]
fn both_layouts_of_execution_traces_read_alike() {
    let file = |is_new, rank: usize| {
        let group = if is_new { json!(["0", "default_pg"]) } else { json!(7000 + rank) };
        let (sequence, own) = (if is_new { json!([5, false]) } else { json!(5) }, json!(rank));
        let wait = json!([sequence, if is_new { &group } else { &own }, rank, "wait", [], []]);
        let rows = json!([sequence, group, rank, "all_to_allv", [1, 2], [rank + 1, rank + 1]]);
        let sum = json!([6, group, rank, "allreduce", [], []]);
        json!({"schema": "1", "nodes": [
            node(is_new, 30, None, wait),
            {"id": 1, "name": "aten::add"},
            node(is_new, 10, Some(("c10::Half", [30, 20 * (rank + 1)])), rows),
            node(is_new, 20, Some(("long int", [3, 3])), sum),
        ]})
    };
    let [old, new] = [false, true].map(|is_new| programs(&[file(is_new, 0), file(is_new, 1)]));
    assert_eq!((&old[1].calls, &old[1].steps), (&new[1].calls, &new[1].steps));
    let Call { dtype, in_split, out_split, .. } = &old[1].calls[0];
    assert_eq!(
        (*dtype, &in_split[..], &out_split[..]),
        (Dtype::Float16, &[10, 20][..], &[20, 20][..])
    );
    assert_eq!(old[1].calls[1].to_string(), "allreduce of 3 int64");
    assert_eq!(old[1].steps, [Post(0), Post(1), Wait(0), Wait(1)]);
}

/// An allreduce of NCCL's with this sequence number and group, and what follows the group's size.
fn nccl_sum(id: usize, sequence: usize, group: &str, more: &[bool]) -> Value {
    let mut tail = json!([sequence, [group, ""], 0, "allreduce", [], [], 0, 1, 2]);
    tail.as_array_mut().unwrap().extend(more.iter().map(|&flag| Value::from(flag)));
    node(true, id, Some(("float", [4, 4])), tail)
}

fn unnamed_wait(id: usize, sequence: usize) -> Value {
    node(true, id, None, json!([sequence, ["", ""], 0, "wait", [], [], -1, -1, 1]))
}

#[test]
fn blocking_calls_in_opposite_orders_are_a_deadlock_however_they_are_recorded() {
    let file = |groups: [&str; 2], has_waits: bool, is_async: &[bool]| {
        let calls = [nccl_sum(1, 5, groups[0], is_async), nccl_sum(3, 5, groups[1], is_async)];
        let waits = [unnamed_wait(2, 5), unnamed_wait(4, 5)].into_iter().filter(|_| has_waits);
        json!({"nodes": Vec::from_iter(calls.into_iter().chain(waits))})
    };
    let files = |waits, is_async| [["0", "1"], ["1", "0"]].map(|it| file(it, waits, is_async));
    assert_refused(&files(true, &[]), &["for ever"]);
    assert_refused(&files(false, &[false]), &["for ever"]);
    assert_eq!(programs(&files(false, &[true]))[0].steps, [Post(0), Post(1), Wait(0), Wait(1)]);
}

#[test]
fn only_waits_for_calls_outside_the_trace_are_stray() {
    let nodes =
        [unnamed_wait(1, 4), nccl_sum(2, 5, "0", &[false]), unnamed_wait(3, 5), unnamed_wait(4, 5)];
    let recording = parse("0.json", json!({"nodes": nodes}).to_string().into()).unwrap();
    assert_eq!(recording.stray_waits(), 1);
}

#[test]
fn a_dispatched_call_counts_once_with_or_without_its_backends_node() {
    let dispatched = |id: usize, device: &str| {
        let values =
            json!([[[1, 2, 0, 7, 4, device]], "<Object>", "<Object>", "<None>", false, -1]);
        let inputs = json!({"values": values, "types": ["GenericList[Tensor(float)]"]});
        json!({"id": id, "name": "c10d::allreduce_", "inputs": inputs})
    };
    let nodes = [
        dispatched(1, "cuda:0"),
        nccl_sum(2, 5, "0", &[]),
        dispatched(3, "cpu"),
        unnamed_wait(4, 5),
    ];
    let file = json!({"nodes": nodes});
    let program = &programs(&[file.clone(), file])[0];
    assert_eq!(Vec::from_iter(program.calls.iter().map(|call| call.input)), [4, 7]);
    assert_eq!(program.steps, [Post(0), Post(1), Wait(1), Wait(0)]);
}

/// A node whose first input is a tensor of floats. `tail` is its other inputs.
fn operator(id: usize, name: &str, tensor: Value, tail: Value) -> Value {
    let values = [&[json!([tensor])][..], tail.as_array().unwrap()].concat();
    let inputs = json!({"values": values, "types": ["GenericList[Tensor(float)]"]});
    json!({"id": id, "name": name, "inputs": inputs})
}

fn dispatched_sum(id: usize, tensor: Value) -> Value {
    operator(id, "c10d::allreduce_", tensor, json!(["<Object>", "<Object>", "<None>", false, -1]))
}

fn tensor(elements: usize, device: &str) -> Value {
    json!([1, 2, 0, elements, 4, device])
}

/// How many calls these nodes make, and the notes on them.
fn calls_and_notes(nodes: &[Value]) -> (usize, String) {
    let recording = parse("0.json", json!({"nodes": nodes}).to_string().into()).unwrap();
    let calls =
        recording.entries.iter().filter(|it| matches!(it, entry::Entry::Call { .. })).count();
    let (name, recordings) = ("0.json".into(), vec![recording]);
    (calls, Trace { name, recordings, is_shared: true, left_out: Vec::new() }.notes().join(" "))
}

#[test]
fn a_dispatched_call_is_not_lost_to_another_calls_node() {
    let ours = |name, elements| {
        let tail = json!([[tensor(elements, "cpu")], "0", 0, 0, false]);
        with(operator(2, name, tensor(elements, "cpu"), tail), json!({"ctrl_deps": 1}))
    };
    for (next, calls) in [
        (ours("ucc:all_reduce", 4), 1),
        (ours("ucc:all_reduce", 8), 2),
        (ours("ucc:all_gather", 4), 2),
        (nccl_sum(2, 5, "0", &[]), 2),
    ] {
        assert_eq!(calls_and_notes(&[dispatched_sum(1, tensor(4, "cpu")), next]).0, calls);
    }
    let on_gpu = |id| dispatched_sum(id, tensor(4, "cuda:0"));
    let (calls, notes) = calls_and_notes(&[on_gpu(1), nccl_sum(2, 5, "0", &[]), on_gpu(3)]);
    assert!(calls == 1 && notes.starts_with("1 c10d:: call(s) on GPUs"), "{notes}");
}

#[test]
fn nccl_may_record_a_call_late_or_in_parts() {
    let call = |id, name| operator(id, name, tensor(4, "cuda:0"), json!(["<Object>", 1, 0]));
    let nccl =
        |id, name| node(true, id, Some(("float", [4, 4])), json!([id, "0", 1, name, [], []]));
    let part = |id| with(nccl(id, "_broadcast_oop"), json!({"ctrl_deps": 1}));
    let batch = [call(1, "c10d::send"), call(2, "c10d::recv_"), nccl(3, "send"), nccl(4, "recv")];
    assert_eq!(calls_and_notes(&batch), (2, String::new()));
    assert_eq!(
        calls_and_notes(&[call(1, "c10d::allgather_"), part(2), part(3)]),
        (2, String::new())
    );
}

#[test]
fn what_gloo_does_not_record_is_noted() {
    let notes = |tensor| calls_and_notes(&[dispatched_sum(1, tensor)]).1;
    assert_eq!(notes(tensor(0, "cpu")), format!("{GUESSED_GROUPS}."));
    assert!(notes(json!([62, 0, 0, 0, 0, ""])).starts_with("1 sparse allreduce(s)"));
}

#[test]
fn groups_come_from_their_declaration_or_from_the_call() {
    let file = |rank: usize| {
        let groups = json!([{"pg_name": "1", "ranks": [2, 0], "group_size": 2}]).to_string();
        let declaration =
            json!({"id": 1, "name": "## process_group:init ##", "inputs": {"values": [groups]}});
        let call = |id, tail| node(true, id, Some(("float", [4, 4])), tail);
        let declared = call(2, json!([1, ["1", ""], 1, "broadcast", [], [], -1, -1, 2]));
        let strided = call(3, json!([1, ["2", ""], 0, "allreduce", [], [], 1, 1, 2]));
        let calls = [vec![&declared], vec![&strided], vec![&declared, &strided]];
        json!({"nodes": Vec::from_iter(calls[rank].iter().chain([&&declaration]))})
    };
    let program = &programs(&[0, 1, 2].map(file))[2];
    let ranks = |call: &Call| &program.groups[call.group].ranks[..];
    assert_eq!(Vec::from_iter(program.calls.iter().map(ranks)), [[2, 0], [1, 2]]);
    assert_eq!(program.calls[0].peer, 1);
}

#[test]
fn uneven_blocks_make_a_vector_collective() {
    let file = |own| json!([entry("all_gather", own, 5), entry("reduce_scatter", 5, own)]);
    let calls = &programs(&[file(2), file(3)])[0].calls;
    assert_eq!((calls[0].kind, &calls[0].out_split[..]), (Kind::Allgatherv, &[2, 3][..]));
    assert_eq!((calls[1].kind, &calls[1].in_split[..]), (Kind::ReduceScatterv, &[2, 3][..]));
}

#[test]
fn disagreements_name_both_files_and_entries() {
    let (sum, barrier) = (entry("all_reduce", 8, 8), json!({"comms": "barrier"}));
    let root = |root: usize| with(entry("broadcast", 8, 8), json!({"root": root}));
    for (first, second, cause) in [
        (sum.clone(), entry("all_reduce", 9, 9), "disagree on the size"),
        (sum.clone(), barrier.clone(), "disagree on the operation"),
        (sum.clone(), with(sum.clone(), json!({"dtype": "int"})), "disagree on the dtype"),
        (root(0), root(1), "disagree on the root"),
        (entry("all_gather", 2, 4), entry("all_gather", 3, 6), "disagree on the size"),
        (alltoallv([1, 2], [1, 3]), alltoallv([3, 1], [5, 1]), "sends 2 elements"),
    ] {
        let files = [json!([barrier, first]), json!([{"comms": "init"}, barrier, second])];
        assert_refused(&files, &["0.json: entry 2 (rank 0", "1.json: entry 3 (rank 1", cause]);
    }
    assert_refused(
        &[json!([sum]), json!([sum, sum])],
        &["1.json: entry 2", "no partner on rank 0"],
    );
    assert_refused(&[json!([transfer("send", 0, 1)]), json!([])], &["no partner on rank 1"]);
}

#[test]
fn a_deadlock_is_found_before_it_runs() {
    let swap = |own: usize, first, second| {
        let ends = |comms| if comms == "send" { [own, 1 - own] } else { [1 - own, own] };
        Value::from_iter(
            [first, second].map(|comms| transfer(comms, ends(comms)[0], ends(comms)[1])),
        )
    };
    let receives_first = [0, 1].map(|rank| swap(rank, "recv", "send"));
    assert_refused(&receives_first, &["for ever", "rank 1 waits at 1.json: entry 1 (recv"]);
    let sends_first = programs(&[0, 1].map(|rank| swap(rank, "send", "recv")));
    assert_eq!(sends_first[0].steps, [Post(0), Post(1), Wait(1), Wait(0)]);
}

#[test]
fn a_bad_entry_is_named_with_its_fault() {
    let sum = |more| with(entry("all_reduce", 8, 8), more);
    for (bad, cause) in [
        (json!(7), "7 is not an object"),
        (json!({"comms": "all_reduce", "dtype": "int"}), "\"in_msg_size\" is missing"),
        (json!({"comms": "all_reduce", "msg_size": 6, "dtype": "int"}), "no whole number of int32"),
        (entry("all_shuffle", 8, 8), "no known operation"),
        (entry("all_to_all", 7, 7), "7 elements do not divide among 2"),
        (entry("all_reduce", 7, 8), "the sizes differ"),
        (sum(json!({"dtype": "quad"})), "no known dtype"),
        (sum(json!({"in_msg_size": -8})), "-8 is not a whole number"),
        (sum(json!({"in_msg_size": "1.000"})), "not a whole number"),
        (sum(json!({"in_msg_size": 1e30})), "beyond the limit"),
        (sum(json!({"world_size": 4})), "recorded on 4 ranks, not 2"),
        (sum(json!({"global_ranks": [0, 5]})), "names rank 5"),
        (sum(json!({"global_ranks": [0, 0]})), "rank 0 twice"),
        (with(entry("broadcast", 8, 8), json!({"root": 2})), "rank 2 is not in its group"),
        (with(alltoallv([1, 1], [1, 1]), json!({"in_split": [2]})), "in_split has 1 counts"),
        (with(alltoallv([1, 1], [1, 1]), json!({"out_split": [2, 1]})), "adds up to 3"),
        (transfer("send", 1, 0), "rank 0 has no part"),
    ] {
        let file = json!([{"comms": "barrier"}, bad]);
        assert_refused(&[file.clone(), file], &["0.json: entry 2: ", cause]);
    }
    let short = json!({"nodes": [node(false, 41, None, json!([1, 2]))]});
    assert_refused(&[short], &["0.json: node 41: its inputs are not"]);
    assert_refused(&[json!({"traceEvents": []})], &["profiler timeline"]);
    assert_refused(&[json!([])], &["no communication"]);
    let error = load(&["[{\"comms\": \"barrier\"},\n{\"comms\": "]).unwrap_err();
    assert!(format!("{error:#}").starts_with("0.json: entry 2: the file is cut short at line 2"));
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let first = r#"{"comms": "all_reduce", "in_msg_size": 8, "out_msg_size": 8, "dtype": "int"}"#;
    let second = r#"{"comms": "barrier", "markers": ["a, ] // \" b"]}"#;
    let clean = format!("[\n{first},\n{second}\n]\n");
    let wide = |bytes: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(bytes))
    };
    let texts = [
        format!("\u{feff}{}\x1a", clean.replace('\n', "\r\n")),
        format!("// by hand\r[{first}, /* two */\r{second},\r]\r\0\0"),
        format!("```json\n{first}\n\n{second}\n```"),
        clean.replace(": 8", ": 8.0").replace("\"comms", "\"Comms").replace("int", " INT"),
        clean.replace(": 8", ": \"8\"").replace("\"dtype", "\"x\": NaN, \"root\": None, \"dtype"),
    ];
    let latin =
        clean.replace("a, ", "~").bytes().map(|b| if b == b'~' { 0xe9 } else { b }).collect();
    let others = [wide(u16::to_le_bytes), wide(u16::to_be_bytes), latin];
    for bytes in texts.map(String::into_bytes).into_iter().chain(others) {
        let text = String::from_utf8_lossy(&bytes);
        assert_eq!(load(&[&bytes]).unwrap(), load(&[&clean]).unwrap(), "{text}");
    }
}

#[test]
fn ranks_come_from_the_number_that_counts_up() {
    let order = |names: &[&str]| {
        let recordings = names.iter().map(|name| Recording::new(name, entry::Format::Basic));
        let ordered = names::in_rank_order(recordings.collect()).map_err(|error| error.to_string());
        ordered.map(|ordered| Vec::from_iter(ordered.into_iter().map(|recording| recording.file)))
    };
    assert_eq!(order(&["7/r1_of_2.json", "7/r0_of_2.json"]).unwrap()[0], "7/r0_of_2.json");
    assert_eq!(order(&["a1.tar: v0_1.json", "a1.tar: v0_0.json"]).unwrap()[1], "a1.tar: v0_1.json");
    assert_eq!(order(&["0_rank1.json", "1_rank0.json"]).unwrap()[0], "1_rank0.json");
    assert_eq!(order(&["1-et-1.0.0.json", "0-et-1.0.1.json"]).unwrap()[0], "0-et-1.0.1.json");
    assert_eq!(order(&["run2.1.json", "run2.0.json"]).unwrap()[0], "run2.0.json");
    for stem in ["et-1.0.2.", "trace.v2.", "low_rank_8_", "local_rank0_global", "v"] {
        let [first, second] = [0, 1].map(|rank| format!("{stem}{rank}.json"));
        assert_eq!(order(&[&second, &first]).unwrap(), [&*first, &*second]);
    }
    assert!(order(&["0.json", "2.json"]).unwrap_err().contains("rank 1 has no file"));
    assert!(order(&["0.json", "0.json.gz"]).unwrap_err().contains("both for rank 0"));
}

/// JSON made of the formats' own words, so that it gets past the first checks.
fn lookalike() -> impl Strategy<Value = Value> {
    const WORDS: [&str; 12] = [
        "all_reduce",
        "all_to_allv",
        "all_gather",
        "reduce_scatter",
        "scatter",
        "broadcast",
        "send",
        "recv",
        "wait",
        "init",
        "int",
        "Tensor(float)",
    ];
    const KEYS: [&str; 13] = [
        "comms",
        "in_msg_size",
        "out_msg_size",
        "msg_size",
        "in_split",
        "out_split",
        "req",
        "root",
        "pg_id",
        "global_ranks",
        "world_size",
        "src_rank",
        "dst_rank",
    ];
    let number = prop_oneof![8 => 0..4_i64, 1 => Just(1 << 40), 1 => any::<i64>()];
    let value = prop_oneof![
        4 => number.clone().prop_map(Value::from),
        2 => prop::collection::vec(number, 0..7).prop_map(Value::from),
        1 => prop::sample::select(&WORDS[..]).prop_map(Value::from),
    ];
    let word = || prop::sample::select(&WORDS[..]);
    let changes = prop::collection::vec((prop::sample::select(&KEYS[..]), value.clone()), 0..3);
    let basic = (word(), changes).prop_map(|(name, changes)| {
        with(
            with(entry(name, 2, 2), json!({"src_rank": 0, "dst_rank": 1})),
            Value::from_iter(changes),
        )
    });
    let tail = (word(), prop::collection::vec(value, 8)).prop_map(|(name, mut values)| {
        values.insert(3, name.into());
        Value::from(values)
    });
    let nodes = (any::<bool>(), 0..9_usize, tail)
        .prop_map(|(is_new, id, tail)| node(is_new, id, Some(("int", [id, 4])), tail));
    prop_oneof![
        prop::collection::vec(basic, 0..4).prop_map(Value::from),
        prop::collection::vec(nodes, 0..3).prop_map(|nodes| json!({"nodes": nodes})),
    ]
}

/// Whatever is accepted posts each call once, in order, and waits for it once afterwards.
fn assert_sound(outcome: Result<Vec<Program>>) {
    match outcome {
        Ok(programs) => programs.iter().for_each(|Program { calls, steps, .. }| {
            let at = |step| steps.iter().position(|other| *other == step).unwrap();
            assert_eq!(steps.len(), 2 * calls.len());
            assert!((0..calls.len()).all(|call| at(Post(call)) < at(Wait(call))));
            assert!((0..calls.len()).map(|call| at(Post(call))).is_sorted());
        }),
        Err(error) => {
            let message = format!("{error:#}");
            assert!(message.contains(".json") || message.contains("no communication"), "{message}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_bytes_are_read_or_refused(bytes in prop::collection::vec(any::<u8>(), 0..64), text in r#"[\[\]{}",:/*#\\ \ré0-9NaTrueinf-]{0,24}"#) {
        assert_sound(load(&[bytes]));
        assert_sound(load(&[text]));
    }

    #[test]
    fn lookalikes_are_read_or_refused(first in lookalike(), second in lookalike(), cut in 0..400_usize) {
        let (first, second) = (first.to_string(), second.to_string());
        assert_sound(load(&[&first]));
        assert_sound(load(&[&first, &first]));
        assert_sound(load(&[&first, &second]));
        assert_sound(load(&[&first[..cut.min(first.len())]]));
    }

    #[test]
    fn strict_json_is_left_as_it_is(words in prop::collection::vec("[ -~]{0,12}", 0..5)) {
        let text = json!({"list": words, "more": [null, true, -1.5]}).to_string();
        prop_assert_eq!(text::to_json(text.clone().into_bytes()).unwrap(), text);
    }

    #[test]
    fn written_counts_read_back(counts in prop::collection::vec(0..1_usize << 33, 9)) {
        let sent = |rank: usize| counts[3 * rank..][..3].to_vec();
        let received = |rank: usize| Vec::from_iter(counts.iter().skip(rank).step_by(3).copied());
        let file = |rank| basic::write(&[basic::Record::alltoallv("long", &sent(rank), &received(rank))]);
        for (rank, program) in load(&[0, 1, 2].map(|rank| file(rank).unwrap())).unwrap().iter().enumerate() {
            prop_assert_eq!(&program.calls[0].in_split, &sent(rank));
            prop_assert_eq!(&program.calls[0].out_split, &received(rank));
        }
    }
}
