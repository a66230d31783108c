import Foundation
import Testing

@testable import MLXQ

struct LocatorTests {
  let scratch = Scratch()

  func locator(_ environment: [String: String] = [:]) -> Locator {
    Locator(
      environment: environment, resources: scratch.url, home: scratch.url.path, systemFolders: [])
  }

  @Test func eachPlaceComesBeforeTheLast() throws {
    var environment = ["PATH": scratch.url.path + "/bin"]
    for name in [".local/bin/mlxq", "bin/mlxq"] {
      let path = try scratch.script(name).path
      #expect(try locator(environment).command(explicit: nil) == [path, "stdio"])
    }
    let named = try scratch.script("venv/bin/python").path
    environment["MLXQ_EXECUTABLE"] = named
    #expect(
      try locator(environment).command(explicit: nil) == [named, "-P", "-m", "mlxq", "stdio"])

    let bundled = try scratch.script("python/bin/python3").path
    #expect(try locator(environment).command(explicit: nil).prefix(3) == [bundled, "-I", "-B"])

    let explicit = try scratch.script("mine")
    #expect(try locator(environment).command(explicit: explicit) == [explicit.path, "stdio"])
  }

  @Test func theNewestUserInstallIsTaken() throws {
    try scratch.script("Library/Python/3.9/bin/mlxq")
    let newest = try scratch.script("Library/Python/3.12/bin/mlxq")
    #expect(try locator().command(explicit: nil) == [newest.path, "stdio"])
  }

  @Test func aWrongPathIsNotPassedOver() throws {
    try scratch.script(".local/bin/mlxq")
    for wrong in [scratch.url, scratch.url.appendingPathComponent("missing")] {
      #expect(throws: MLXQError.notFound(searched: [wrong.path])) {
        try locator().command(explicit: wrong)
      }
    }
  }
}
