import Foundation

/// One end of a socket pair. Unlike a pipe, it can be written without a SIGPIPE on both systems,
/// and shut down under a thread that is blocked on it.
final class Socket: Sendable {
  let descriptor: Int32

  private init(_ descriptor: Int32) { self.descriptor = descriptor }

  deinit { close(descriptor) }

  static func pair() throws -> (Socket, Socket) {
    #if canImport(Darwin)
      let kind = SOCK_STREAM
    #else
      let kind = Int32(SOCK_STREAM.rawValue | SOCK_CLOEXEC.rawValue)
    #endif
    var ends: [Int32] = [-1, -1]
    guard socketpair(AF_UNIX, kind, 0, &ends) == 0 else { throw SystemError(code: errno) }
    defer { for end in ends { close(end) } }
    return (try copy(of: ends[0]), try copy(of: ends[1]))
  }

  /// Above the standard three, which an app may have closed, and not inherited by its children.
  private static func copy(of end: Int32) throws -> Socket {
    let descriptor = fcntl(end, F_DUPFD_CLOEXEC, 3)
    guard descriptor >= 0 else { throw SystemError(code: errno) }
    let socket = Socket(descriptor)
    #if canImport(Darwin)
      var on: Int32 = 1
      let size = socklen_t(MemoryLayout<Int32>.size)
      guard setsockopt(descriptor, SOL_SOCKET, SO_NOSIGPIPE, &on, size) == 0 else {
        throw SystemError(code: errno)
      }
    #endif
    return socket
  }

  /// Blocks until the other end closes.
  func readAll(_ receive: (ArraySlice<UInt8>) -> Void) {
    let capacity = 1 << 16
    var buffer = [UInt8](repeating: 0, count: capacity)
    while true {
      let count = read(descriptor, &buffer, capacity)
      if count < 0 && errno == EINTR { continue }
      if count <= 0 { return }
      #if canImport(Darwin)
        autoreleasepool { receive(buffer[..<count]) }
      #else
        receive(buffer[..<count])
      #endif
    }
  }

  /// Blocks, and gives up if the other end has closed.
  func writeAll(_ data: Data) {
    #if canImport(Darwin)
      let flags: Int32 = 0
    #else
      let flags = Int32(MSG_NOSIGNAL)
    #endif
    data.withUnsafeBytes { (bytes: UnsafeRawBufferPointer) in
      guard let start = bytes.baseAddress else { return }
      var sent = 0
      while sent < bytes.count {
        let count = send(descriptor, start + sent, bytes.count - sent, flags)
        if count < 0 && errno == EINTR { continue }
        if count <= 0 { return }
        sent += count
      }
    }
  }

  func shutDown() { shutdown(descriptor, Int32(SHUT_RDWR)) }
}

struct SystemError: Error, CustomStringConvertible {
  let code: Int32
  var description: String { String(cString: strerror(code)) }
}
