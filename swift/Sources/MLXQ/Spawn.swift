import Foundation

/// Starts a program in a process group (0 for a new one), which `Process` cannot do.
func spawn(_ command: [String], group: pid_t, streams: [Socket]) throws -> pid_t {
  func check(_ code: Int32) throws {
    if code != 0 { throw SystemError(code: code) }
  }

  var flags = POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF
  #if canImport(Darwin)
    var actions: posix_spawn_file_actions_t?
    var attributes: posix_spawnattr_t?
    flags |= POSIX_SPAWN_CLOEXEC_DEFAULT
  #else
    var actions = posix_spawn_file_actions_t()
    var attributes = posix_spawnattr_t()
  #endif
  try check(posix_spawn_file_actions_init(&actions))
  defer { posix_spawn_file_actions_destroy(&actions) }
  try check(posix_spawnattr_init(&attributes))
  defer { posix_spawnattr_destroy(&attributes) }

  for (number, stream) in streams.enumerated() {
    try check(posix_spawn_file_actions_adddup2(&actions, stream.descriptor, Int32(number)))
  }
  // Swift's threads block signals and apps ignore some. A child would inherit both.
  var signals = sigset_t()
  sigemptyset(&signals)
  try check(posix_spawnattr_setsigmask(&attributes, &signals))
  for signal in [SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGTERM] { sigaddset(&signals, signal) }
  try check(posix_spawnattr_setsigdefault(&attributes, &signals))
  try check(posix_spawnattr_setpgroup(&attributes, group))
  try check(posix_spawnattr_setflags(&attributes, Int16(flags)))

  let environment = ProcessInfo.processInfo.environment.map { "\($0.key)=\($0.value)" }
  let arguments = cStrings(command)
  let variables = cStrings(environment)
  defer { for string in arguments + variables { free(string) } }
  var pid: pid_t = 0
  try withExtendedLifetime(streams) {
    try check(posix_spawn(&pid, command[0], &actions, &attributes, arguments, variables))
  }
  return pid
}

/// Blocks until a child has ended, and says how it did.
@discardableResult
func reap(_ pid: pid_t) -> String {
  var status: Int32 = 0
  while waitpid(pid, &status, 0) < 0 {
    if errno != EINTR { return "ended" }  // an app that ignores SIGCHLD is not told how
  }
  let signal = status & 0x7f
  return signal == 0 ? "exited with status \(status >> 8 & 0xff)" : "was ended by signal \(signal)"
}

private func cStrings(_ strings: [String]) -> [UnsafeMutablePointer<CChar>?] {
  var pointers: [UnsafeMutablePointer<CChar>?] = []
  for string in strings { pointers.append(strdup(string)) }
  return pointers + [nil]
}
