import Foundation

/// Finds the command that starts the engine.
struct Locator {
  var environment = ProcessInfo.processInfo.environment
  var resources = Bundle.main.resourceURL
  var home = NSHomeDirectory()
  var systemFolders = ["/opt/homebrew/bin", "/usr/local/bin", "/opt/local/bin"]

  /// A path that is named is never passed over for another.
  func command(explicit: URL?) throws -> [String] {
    if let explicit { return try command(firstOf: [explicit.path]) }
    if let python = resources?.appendingPathComponent("python/bin/python3").path,
      FileManager.default.fileExists(atPath: python)
    {
      // The user's Python settings must not reach it, and a new .pyc would break the signature.
      return [python, "-I", "-B", "-m", "mlxq", "stdio"]
    }
    if let named = environment["MLXQ_EXECUTABLE"], !named.isEmpty {
      return try command(firstOf: [named])
    }
    return try command(firstOf: folders.map { $0 + "/mlxq" })
  }

  /// An app that is started from the Finder does not have the shell's PATH.
  private var folders: [String] {
    let path = (environment["PATH"] ?? "").split(separator: ":").map(String.init)
    let conda = ["miniforge3", "miniconda3", "anaconda3"].map { "\(home)/\($0)/bin" }
    let all =
      path.filter { $0.hasPrefix("/") } + ["\(home)/.local/bin"] + systemFolders
      + versions(in: "\(home)/Library/Python")
      + versions(in: "/Library/Frameworks/Python.framework/Versions") + conda
    var seen = Set<String>()
    return all.filter { seen.insert($0).inserted }
  }

  private func versions(in folder: String) -> [String] {
    let names = (try? FileManager.default.contentsOfDirectory(atPath: folder)) ?? []
    return names.sorted { $0.compare($1, options: .numeric) == .orderedDescending }
      .map { "\(folder)/\($0)/bin" }
  }

  private func command(firstOf paths: [String]) throws -> [String] {
    guard let path = paths.first(where: isProgram) else {
      throw MLXQError.notFound(searched: paths)
    }
    // -P keeps a folder named mlxq in the working directory from being imported instead.
    let isPython = URL(fileURLWithPath: path).lastPathComponent.hasPrefix("python")
    return isPython ? [path, "-P", "-m", "mlxq", "stdio"] : [path, "stdio"]
  }

  private func isProgram(_ path: String) -> Bool {
    var isFolder: ObjCBool = false
    return FileManager.default.fileExists(atPath: path, isDirectory: &isFolder)
      && !isFolder.boolValue && FileManager.default.isExecutableFile(atPath: path)
  }
}
