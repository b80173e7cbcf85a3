//! The verifier is tested by breaking good plans.

use ucc_plan::Area::{Dst, Scratch, Src};
use ucc_plan::Collective::{self, *};
use ucc_plan::verify::FaultKind::{self, *};
use ucc_plan::verify::Scenario;
use ucc_plan::{
    Accumulation, Builder, Input, Length, LocalCopy, Params, Plan, Repeat, Round, Span, Start,
    Topology, algorithms,
};

/// Four ranks with blocks of eight elements.
fn call(collective: Collective) -> Scenario {
    Scenario::new(collective, Topology::new([0; 4])).count(8)
}

fn good_plans(scenario: &Scenario, name: &str, params: Params) -> Vec<Plan> {
    let algorithm = algorithms().iter().find(|a| a.name == name && scenario.suits(a)).unwrap();
    let plans = scenario.plans(algorithm, &params);
    scenario.verify(&plans).unwrap();
    plans
}

fn fault(scenario: Scenario, name: &str, damage: impl FnOnce(&mut [Plan])) -> FaultKind {
    let mut plans = good_plans(&scenario, name, Params { radix: Some(2), ..Params::default() });
    damage(&mut plans);
    scenario.verify(&plans).unwrap_err().kind
}

fn rounds(plan: &mut Plan) -> &mut Vec<Round> {
    &mut plan.lanes[0].stages[0].rounds
}

/// The fault after `damage` to the first round of rank 2.
fn round_fault(scenario: Scenario, name: &str, damage: impl FnOnce(&mut Round)) -> FaultKind {
    fault(scenario, name, |plans| damage(&mut rounds(&mut plans[2])[0]))
}

/// The fault after rank 2 ends with one more copy.
fn copy_fault(scenario: Scenario, from: Span, to: Span) -> FaultKind {
    fault(scenario, "direct", |plans| {
        let copies = vec![LocalCopy { from, to }];
        rounds(&mut plans[2]).push(Round { copies, ..Round::default() });
    })
}

/// The verdict on a barrier in which each rank does what `write` says.
fn barrier(size: usize, write: impl Fn(&mut Builder, usize)) -> Result<usize, FaultKind> {
    let plan = |rank| {
        let mut plan = Builder::new(size, 1);
        write(&mut plan, rank);
        plan.finish()
    };
    let plans: Vec<_> = (0..size).map(plan).collect();
    let verdict = Scenario::new(Barrier, Topology::new(vec![0; size])).verify(&plans);
    verdict.map(|report| report.depth).map_err(|fault| fault.kind)
}

const SIGNAL: [Span; 1] = [Span::EMPTY];

#[test]
fn finds_malformed_plans() {
    let alltoall = |damage: fn(&mut Round)| round_fault(call(Alltoall), "direct", damage);
    assert_eq!(alltoall(|round| round.sends[0].peer = 2), Malformed);
    assert_eq!(alltoall(|round| round.recvs[0].peer = 4), Malformed);
    assert_eq!(alltoall(|round| round.sends.push(round.sends[0])), Malformed);
    assert_eq!(alltoall(|round| round.sends[0].span.start = Start::Block(1)), Malformed);
    assert_eq!(alltoall(|round| round.copies[0].to.length = Length::Bytes(7)), Malformed);
    let cut_element =
        |plans: &mut [Plan]| plans[0].lanes[0].stages[0].repeat = Repeat::Windowed { bytes: 6 };
    assert_eq!(fault(call(Allreduce), "direct", cut_element), Malformed);
    let no_input = |round: &mut Round| round.reduces[0].inputs.clear();
    assert_eq!(round_fault(call(Allreduce), "direct", no_input), Malformed);
}

#[test]
fn finds_messages_whose_ends_differ() {
    let alltoall = |damage: fn(&mut Round)| round_fault(call(Alltoall), "direct", damage);
    assert_eq!(alltoall(|round| round.sends.truncate(2)), Unmatched);
    assert_eq!(alltoall(|round| round.recvs.truncate(2)), Unmatched);
    assert_eq!(alltoall(|round| round.sends[1].tag += 1), Unmatched);
    assert_eq!(alltoall(|round| round.sends[1].span.length = Length::Bytes(7)), Unmatched);
    for repeat in [Repeat::Windowed { bytes: 4 }, Repeat::Shifted { times: 2, bytes: 0 }] {
        let repeat_alone = |plans: &mut [Plan]| plans[1].lanes[0].stages[0].repeat = repeat;
        assert_eq!(fault(call(Alltoall), "direct", repeat_alone), Unmatched);
    }
}

#[test]
fn finds_plans_that_need_buffering() {
    let send_first = |plan: &mut Builder, rank: usize| {
        plan.send(1 - rank, SIGNAL).round().recv(1 - rank, SIGNAL);
    };
    assert_eq!(barrier(2, send_first), Err(Deadlock));
}

#[test]
fn finds_plans_that_need_receives_to_finish_one_by_one() {
    // Rank 0 takes its second message in the batch of the first, which must end before it is sent.
    let exchange = |batched: bool| {
        barrier(2, |plan, rank| match rank {
            0 if batched => _ = plan.recv(1, SIGNAL).recv(1, SIGNAL).round().send(1, SIGNAL),
            0 => _ = plan.recv(1, SIGNAL).round().recv(1, SIGNAL).round().send(1, SIGNAL),
            _ => _ = plan.send(0, SIGNAL).round().send(0, SIGNAL).round().recv(0, SIGNAL),
        })
    };
    assert_eq!(exchange(false), Ok(2));
    assert_eq!(exchange(true), Err(Deadlock));
}

#[test]
fn finds_lanes_that_cannot_run_in_order() {
    assert_eq!(fault(call(Bcast), "dbt", |plans| plans[2].lanes.reverse()), Deadlock);
}

#[test]
fn finds_races() {
    let overwrite_what_is_sent = |round: &mut Round| round.recvs[0].span = round.sends[0].span;
    assert_eq!(
        round_fault(call(Alltoall).in_place(|_| true), "direct", overwrite_what_is_sent),
        Race
    );
    let write_twice = |round: &mut Round| round.recvs[0].span = round.recvs[1].span;
    assert_eq!(round_fault(call(Alltoall), "direct", write_twice), Race);
    assert_eq!(copy_fault(call(Alltoall), Span::fixed(Dst, 0, 8), Span::fixed(Dst, 7, 8)), Race);

    let copy_in_its_own_lane = |plans: &mut [Plan]| {
        let mut lane = plans[2].lanes[0].clone();
        lane.stages[0].rounds = rounds(&mut plans[2]).split_off(1);
        plans[2].lanes.push(lane);
    };
    assert_eq!(fault(call(Alltoall).in_place(|_| true), "direct", copy_in_its_own_lane), Race);
}

#[test]
fn only_the_first_two_inputs_may_be_the_output() {
    let scenario = call(ReduceScatter).in_place(|_| true);
    let mut plans = good_plans(&scenario, "direct", Params::default());
    rounds(&mut plans[2])[0].reduces[0].inputs.swap(0, 1);
    scenario.verify(&plans).unwrap();
    assert_eq!(round_fault(scenario, "direct", |round| round.reduces[0].inputs.swap(0, 2)), Race);
}

#[test]
fn finds_forbidden_writes() {
    let byte = |area, offset| Span::fixed(area, offset, 1);
    assert_eq!(copy_fault(call(Alltoall), byte(Dst, 16), byte(Src, 16)), ForbiddenWrite);
    assert_eq!(copy_fault(call(Alltoall), byte(Src, 0), byte(Dst, 32)), ForbiddenWrite);
    assert_eq!(copy_fault(call(Alltoall), byte(Src, 0), byte(Scratch, 0)), ForbiddenWrite);
    let (gap, kept) = (byte(Dst, 0), byte(Dst, 0));
    assert_eq!(copy_fault(call(Allgatherv), byte(Dst, 2), gap), ForbiddenWrite);
    assert_eq!(
        copy_fault(call(ReduceScatter).in_place(|_| true), byte(Dst, 1), kept),
        ForbiddenWrite
    );
    assert_eq!(copy_fault(call(Bcast).root(2), byte(Dst, 1), kept), ForbiddenWrite);
    assert_eq!(copy_fault(call(Reduce), byte(Src, 0), byte(Dst, 0)), ForbiddenWrite);
}

#[test]
fn finds_reads_of_nothing() {
    let beyond_the_end = |round: &mut Round| round.sends[0].span.start = Start::At(25);
    assert_eq!(round_fault(call(Alltoall), "direct", beyond_the_end), UndefinedRead);
    assert_eq!(round_fault(call(Allgather), "ring", |round| round.copies.clear()), UndefinedRead);
}

#[test]
fn finds_wrong_results() {
    let alltoall = |damage: fn(&mut Round)| round_fault(call(Alltoall), "direct", damage);
    assert_eq!(alltoall(|round| round.copies.clear()), WrongResult);
    assert_eq!(alltoall(|round| round.sends[0].span = round.sends[1].span), WrongResult);
    let swap_givers = |round: &mut Round| {
        (round.recvs[0].peer, round.recvs[1].peer) = (round.recvs[1].peer, round.recvs[0].peer);
    };
    assert_eq!(alltoall(swap_givers), WrongResult);
}

#[test]
fn finds_wrong_reductions() {
    let broken = |damage: fn(&mut Round)| round_fault(call(ReduceScatter), "direct", damage);
    let other_block =
        |round: &mut Round| round.reduces[0].inputs[0] = Input::Local(round.sends[0].span);
    assert_eq!(broken(other_block), WrongOperands);
    let own_twice = |round: &mut Round| {
        let reduce = &mut round.reduces[0];
        reduce.inputs.push(reduce.inputs[0]);
        reduce.weights.push(1);
    };
    assert_eq!(broken(own_twice), WrongOperands);
    let without_own = |round: &mut Round| {
        round.reduces[0].inputs.remove(0);
        round.reduces[0].weights.remove(0);
    };
    assert_eq!(broken(without_own), WrongResult);
    let commute = |round: &mut Round| round.reduces[0].inputs.swap(0, 1);
    assert_eq!(round_fault(call(Allreduce), "direct", commute), OrderDiffers);
}

#[test]
fn finds_averages_divided_early_or_never() {
    let early = |round: &mut Round| round.reduces[0].weights = vec![2, 2];
    assert_eq!(round_fault(call(Allreduce), "knomial", early), Weight);
    let never = |plans: &mut [Plan]| rounds(&mut plans[2])[1].reduces[0].weights = vec![1, 1];
    assert_eq!(fault(call(Allreduce), "knomial", never), Weight);
    let none = |round: &mut Round| round.reduces[0].weights.clear();
    assert_eq!(round_fault(call(Allreduce), "direct", none), Malformed);
}

#[test]
fn finds_sums_that_are_not_reproducible() {
    let reproducible = |collective| call(collective).accumulation(Accumulation::Reproducible);
    let swap = |round: &mut Round| round.reduces[0].inputs.swap(2, 3);
    assert_eq!(round_fault(reproducible(ReduceScatter), "direct", swap), NotInRankOrder);

    // The order is right, but the sum of the first three is rounded on its way.
    let in_two_steps = |plans: &mut [Plan]| {
        let first = &mut rounds(&mut plans[3])[0].reduces[0];
        let mut second = first.clone();
        second.inputs = vec![Input::Local(first.output), first.inputs.pop().unwrap()];
        (first.weights, second.weights) = (vec![1; 3], vec![3, 1]);
        rounds(&mut plans[3]).push(Round { reduces: vec![second], ..Round::default() });
    };
    assert_eq!(fault(reproducible(ReduceScatter), "direct", in_two_steps), NotInRankOrder);

    let no_window = |plans: &mut [Plan]| plans[0].lanes[0].stages[0].repeat = Repeat::Once;
    assert_eq!(fault(reproducible(ReduceScatterv), "direct", no_window), Malformed);
}

#[test]
fn finds_ranks_that_leave_early() {
    let one_round = |plans: &mut [Plan]| plans.iter_mut().for_each(|plan| rounds(plan).truncate(1));
    assert_eq!(fault(call(Barrier), "dissemination", one_round), Causality);
    // Rank 2 is between the root and rank 3.
    let pass_on_first = |plans: &mut [Plan]| rounds(&mut plans[2]).reverse();
    assert_eq!(fault(call(Fanin), "knomial", pass_on_first), Causality);
    assert_eq!(fault(call(Fanout), "knomial", pass_on_first), Causality);
    assert_eq!(
        fault(call(Allreduce).count(0), "direct", |plans| plans.fill(Plan::default())),
        Causality
    );
    let no_answer = |plan: &mut Builder, rank| match rank {
        0 => _ = plan.send(1, SIGNAL),
        _ => _ = plan.recv(0, SIGNAL),
    };
    assert_eq!(barrier(2, no_answer), Err(Causality));
}

#[test]
fn no_round_of_any_algorithm_can_be_left_out() {
    let params = Params { radix: Some(2), fragment_bytes: Some(24), ..Params::default() };
    for algorithm in algorithms() {
        let scenario = Scenario::new(algorithm.collective, Topology::new([0; 5])).count(60);
        let plans = scenario.plans(algorithm, &params);
        for (rank, plan) in plans.iter().enumerate() {
            for round in 0..plan.lanes[0].stages[0].rounds.len() {
                let mut broken = plans.clone();
                let left_out = std::mem::take(&mut rounds(&mut broken[rank])[round]);
                let only_copies = left_out.sends.is_empty() && left_out.arrivals().next().is_none();
                let may_be_empty = only_copies && algorithm.collective.is_vector();
                assert!(may_be_empty || scenario.verify(&broken).is_err(), "{algorithm:?}");
            }
        }
    }
}
