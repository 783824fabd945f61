cmake_minimum_required(VERSION 3.22)
project(roundel_example LANGUAGES CXX)

find_package(roundel 0.1 REQUIRED)

add_executable(allreduce allreduce.cc)
target_link_libraries(allreduce PRIVATE roundel::roundel)
