# The library, its headers, and what `find_package(roundel)` reads. The layout is the same in a
# prefix of its own and inside the Python package.

include(CMakePackageConfigHelpers)

install(TARGETS roundel EXPORT roundel LIBRARY DESTINATION lib)
install(DIRECTORY include/roundel DESTINATION include)
install(EXPORT roundel NAMESPACE roundel:: FILE roundel-config.cmake DESTINATION lib/cmake/roundel)
write_basic_package_version_file(roundel-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/roundel-config-version.cmake DESTINATION lib/cmake/roundel)

# The aliases stay in a folder of ours, so that they overwrite no file of a real Horovod. The .pth
# file appends that folder to Python's path, and the launcher puts it first.
if(ROUNDEL_BUILD_PYTHON)
  install(DIRECTORY python/aliases/distributed_embeddings python/aliases/horovod
          DESTINATION aliases FILES_MATCHING PATTERN "*.py" PATTERN __pycache__ EXCLUDE)
endif()
if(SKBUILD)
  install(FILES python/aliases/roundel-aliases.pth DESTINATION ${SKBUILD_PLATLIB_DIR})
endif()
