//! Events. A wait binds to the record that was the latest when the wait was submitted.

use super::abi::{Out, Table};
use super::calls::call;
use super::capture::Position;
use super::context::{self, Context};
use super::error::{Code, Result, ensure, valid};
use super::queue::Mark;
use super::stream;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

#[derive(Clone)]
enum Record {
    Never,
    Queued(Mark, Arc<OnceLock<Instant>>),
    Captured(Position),
}

pub struct Event {
    pub context: Arc<Context>,
    flags: u32,
    record: Mutex<Record>,
}

pub static EVENTS: Table<Event> = Table::new();

impl Event {
    fn record(&self) -> Record {
        self.record.lock().unwrap().clone()
    }

    /// What the host may wait for.
    fn mark(&self) -> Result<Option<Mark>> {
        match self.record() {
            Record::Never => Ok(None),
            Record::Queued(mark, _) => Ok(Some(mark)),
            Record::Captured(position) => Err(position
                .capture
                .invalidate(Code::CapturedEvent, "it was recorded in a capture")),
        }
    }

    fn time(&self) -> Result<Instant> {
        self.context.healthy()?;
        ensure(self.flags & DISABLE_TIMING == 0, Code::InvalidHandle, "timing is disabled")?;
        let Record::Queued(_, time) = self.record() else {
            return Err(Code::InvalidHandle.because("the event is not recorded"));
        };
        time.get().copied().ok_or(Code::NotReady.because("the event has not happened"))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: Out<usize>, flags: u32) -> u32 {
    call("cuEventCreate", || {
        valid(flags < 8 && flags & (INTERPROCESS | DISABLE_TIMING) != INTERPROCESS, "bad flags")?;
        let context = context::current()?;
        out.set(EVENTS.add(Event { context, flags, record: Record::Never.into() }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(handle: usize) -> u32 {
    call("cuEventDestroy", || EVENTS.remove(handle)?.context.healthy())
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(handle: usize, stream: usize) -> u32 {
    call("cuEventRecord", || {
        let (event, stream) = (EVENTS.get(handle)?, stream::for_work(stream)?);
        let same = event.context.id == stream.context.id;
        ensure(same, Code::InvalidHandle, "the event and the stream are of different contexts")?;
        let record = if let Some(position) = stream.position() {
            position.capture.check()?;
            Record::Captured(position)
        } else {
            let time = Arc::new(OnceLock::new());
            let stamp = time.clone();
            stream.submit(move |_| {
                stamp.get_or_init(Instant::now);
                Ok(())
            })?;
            Record::Queued(stream.last(), time)
        };
        *event.record.lock().unwrap() = record;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: usize, handle: usize, flags: u32) -> u32 {
    call("cuStreamWaitEvent", || {
        let (event, stream) = (EVENTS.get(handle)?, stream::for_work(stream)?);
        ensure(flags == 0, Code::NotSupported, "the stand-in has no external event nodes")?;
        match (event.record(), stream.position()) {
            (Record::Never, _) => Ok(()),
            (Record::Captured(position), _) => stream.join(position),
            (Record::Queued(..), Some(position)) => {
                let why = "the event was recorded outside the capture";
                Err(position.capture.invalidate(Code::StreamCaptureIsolation, why))
            }
            (Record::Queued(mark, _), None) => stream.submit(move |_| {
                mark.wait();
                Ok(())
            }),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(handle: usize) -> u32 {
    call("cuEventQuery", || {
        let event = EVENTS.get(handle)?;
        super::capture::refuse_unsafe_call()?;
        stream::ready(event.mark()?.is_none_or(|mark| mark.is_reached()), &event.context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(handle: usize) -> u32 {
    call("cuEventSynchronize", || {
        let event = EVENTS.get(handle)?;
        super::capture::refuse_unsafe_call()?;
        event.mark()?.iter().for_each(Mark::wait);
        event.context.healthy()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(out: Out<f32>, start: usize, end: usize) -> u32 {
    call("cuEventElapsedTime", || {
        let (start, end) = (EVENTS.get(start)?.time()?, EVENTS.get(end)?.time()?);
        out.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    })
}
