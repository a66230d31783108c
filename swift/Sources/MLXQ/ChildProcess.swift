import Foundation

/// A program that cannot outlive this one. Whatever blocks is kept off the cooperative threads.
///
/// It shares a process group with a shell that waits on a socket of ours, and kills the group when
/// that closes. This needs nothing of an app that has crashed, nor of a Python stuck in native code.
final class ChildProcess: Sendable {
  let pid: pid_t
  let group: pid_t
  private let lifeline: Socket
  private let input: Socket
  private let output: Socket
  private let errors: Socket
  private let writer = DispatchQueue(label: "mlxq.input", qos: .userInitiated)
  private let groupIsOurs = Locked(true)

  init(_ command: [String]) throws {
    let (lifeline, watched) = try Socket.pair()
    let (input, stdin) = try Socket.pair()
    let (output, stdout) = try Socket.pair()
    let (errors, stderr) = try Socket.pair()
    // A Mac's sh is bash, whose `read` gives up after TMOUT and may inherit `set -e`.
    let script = "unset TMOUT; read line || :; kill -s KILL 0"
    let watcher = ["/bin/sh", "-c", script, "mlxq-watcher"]
    let group = try spawn(watcher, group: 0, streams: [watched, watched, watched])
    do {
      self.pid = try spawn(command, group: group, streams: [stdin, stdout, stderr])
    } catch {
      kill(group, SIGKILL)
      Thread.detachNewThread { reap(group) }
      throw error
    }
    self.group = group
    self.lifeline = lifeline
    self.input = input
    self.output = output
    self.errors = errors
  }

  /// `ended` comes last, with how the program ended and the end of its stderr.
  func observe(
    received: @escaping @Sendable (ArraySlice<UInt8>) -> Void,
    ended: @escaping @Sendable (_ how: String, _ log: String) -> Void
  ) {
    let readers = DispatchGroup()
    let log = Locked<[UInt8]>([])
    start("mlxq.output", in: readers) { self.output.readAll(received) }
    start("mlxq.errors", in: readers) {
      self.errors.readAll { bytes in
        log.withLock { $0 = Array(($0 + bytes).suffix(2000)) }
        try? FileHandle.standardError.write(contentsOf: Data(bytes))
      }
    }
    start("mlxq.exit", in: nil) {
      let how = reap(self.pid)
      self.stop()
      // Once the watcher is reaped, its number may go to another process.
      self.groupIsOurs.withLock { $0 = false }
      reap(self.group)
      // Only a descendant that has left the group can keep the readers waiting.
      _ = readers.wait(timeout: .now() + 2)
      for socket in [self.input, self.output, self.errors] { socket.shutDown() }
      ended(how, log.withLock { String(decoding: $0, as: UTF8.self) })
    }
  }

  func write(_ data: Data) {
    writer.async { self.input.writeAll(data) }
  }

  func stop() {
    groupIsOurs.withLock { if $0 { kill(-group, SIGKILL) } }
  }

  private func start(_ name: String, in set: DispatchGroup?, _ work: @escaping @Sendable () -> Void)
  {
    set?.enter()
    let thread = Thread {
      work()
      set?.leave()
    }
    thread.name = name
    thread.qualityOfService = .userInitiated
    thread.start()
  }
}
